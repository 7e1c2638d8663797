"""Loads a recipe's reward functions and calls them as TRL would. `docs/rewards.md` has the convention."""

import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import math
import pickle
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any

from transformers import TrainerState

from rlmath.config import RewardSpec
from rlmath.errors import UserError, did_you_mean, first_line
from rlmath.shipped import REWARDS

# The training loop logs `reward/mean` and `reward/std` itself.
RESERVED_NAMES = ("mean", "std")
SAMPLE_ARGUMENTS = {"prompts", "completions", "completion_ids", "problem", "answer", "solution"}


@dataclass(frozen=True)
class Scores:
    total: list[float | None]  # weighted sum; None where no function applied
    by_name: dict[str, list[float | None]]  # unweighted
    metrics: dict[str, float]  # from log_metric, averaged
    extras: dict[str, list[Any]]  # from log_extra


class Scorer:
    """The weighted sum of some reward functions, all of which are loaded at construction."""

    def __init__(self, specs: Sequence[RewardSpec]) -> None:
        self._rewards: dict[str, _Reward] = {}
        for spec in specs:
            reward = _load(spec)
            if reward.name in RESERVED_NAMES:
                raise UserError(f"A reward cannot be called '{reward.name}'. Give {spec.function} a `name`.")
            if reward.name in self._rewards:
                raise UserError(f"Two rewards are called '{reward.name}'. Give one of them a `name`.")
            self._rewards[reward.name] = reward

    def __call__(
        self,
        *,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        columns: Mapping[str, Sequence[Any]],
        step: int,
        max_steps: int,
    ) -> Scores:
        samples = {
            **columns,
            "prompts": prompts,
            "completions": completions,
            "completion_ids": completion_ids,
        }
        # Every call starts before any is awaited, so that async functions overlap.
        calls = [_Call(reward, samples, step, max_steps) for reward in self._rewards.values()]
        by_name = {call.reward.name: call.values() for call in calls}

        total: list[float | None] = []
        for values in zip(*by_name.values(), strict=True):
            weighted = zip(self._rewards.values(), values, strict=True)
            terms = [reward.weight * value for reward, value in weighted if value is not None]
            total.append(sum(terms) if terms else None)

        metrics = defaultdict(list)
        extras: dict[str, list[Any]] = {}
        for call in calls:
            for name, value in call.metrics:
                metrics[name].append(value)
            for name, column in call.extras.items():
                extras[f"{call.reward.name}/{name}" if name in extras else name] = column
        return Scores(total, by_name, {name: fmean(values) for name, values in metrics.items()}, extras)


@dataclass(frozen=True)
class _Reward:
    name: str
    weight: float
    function: Callable[..., Any]
    accepts: set[str] | None  # None when it takes **kwargs
    requires: list[str]


class _Call:
    """One function's run on one batch, and what it logged."""

    def __init__(self, reward: _Reward, samples: Mapping[str, Sequence[Any]], step: int, max_steps: int):
        self.reward, self.samples, self.step, self.max_steps = reward, samples, step, max_steps
        self.metrics: list[tuple[str, float]] = []
        self.extras: dict[str, list[Any]] = defaultdict(list)
        self.output: Future[Any] = Future()
        arguments = self._arguments()
        try:
            output = reward.function(**arguments)
            output = list(output) if isinstance(output, Iterator) else output
        except Exception as error:
            self.output.set_exception(error)
        else:
            if inspect.isawaitable(output):
                self.output = asyncio.run_coroutine_threadsafe(_awaited(output), _event_loop())
            else:
                self.output.set_result(output)

    def values(self) -> list[float | None]:
        """Waits for the function, and checks that it gave a finite number or None for every sample."""
        count = len(self.samples["completions"])
        try:
            output = self.output.result()
            is_list = isinstance(output, Iterable) and not isinstance(output, str | bytes | Mapping | set)
            values = list(output) if is_list else None
        except Exception as error:
            raise self._error(f"raised {_describe(error)} on {self._culprit(error)}") from error
        if values is None:
            raise self._error(f"returned {output!r:.60}, not a list with a value for each completion")
        if len(values) != count:
            raise self._error(
                f"returned {len(values)} values for {count} completions, from {self._sample(0)}"
            )
        for name, column in self.extras.items():
            if len(column) != count:
                raise self._error(f"gave log_extra {len(column)} values of '{name}' for {count} completions")
        for index, value in enumerate(values):
            if value is not None and not _is_finite_number(value):
                raise self._error(
                    f"returned {value!r:.60}, not a finite number or None, for {self._sample(index)}"
                )
        return [None if value is None else float(value) for value in values]

    def _arguments(self) -> dict[str, Any]:
        hooks = {
            "trainer_state": TrainerState(global_step=self.step, max_steps=self.max_steps),
            "log_metric": lambda name, value: self.metrics.append((name, float(value))),
            "log_extra": lambda column, values: self.extras[column].extend(values),
        }
        offered = [*self.samples, *hooks]
        for name in self.reward.requires:
            if name not in offered:
                raise UserError(
                    f"Reward '{self.reward.name}' needs '{name}', which is not a column of the data."
                    + (did_you_mean(name, offered) or f" It can have: {', '.join(offered)}.")
                )
        wanted = self.reward.accepts if self.reward.accepts is not None else set(offered)
        # A private copy, which the function may alter. Pickling is much faster than deepcopy on token ids.
        copied = pickle.loads(pickle.dumps({k: list(v) for k, v in self.samples.items() if k in wanted}))
        return copied | {name: hook for name, hook in hooks.items() if name in wanted}

    def _culprit(self, error: Exception) -> str:
        """A function sees a whole batch, so the sample at fault is found by trying each alone."""
        for index in range(len(self.samples["completions"])):
            alone = {name: values[index : index + 1] for name, values in self.samples.items()}
            again = _Call(self.reward, alone, self.step, self.max_steps).output.exception()
            if again is not None and _describe(again) == _describe(error):
                return self._sample(index)
        return f"the batch that starts with {self._sample(0)}"

    def _sample(self, index: int) -> str:
        problem = self.samples.get("problem", self.samples["prompts"])[index]
        completion = self.samples["completions"][index]
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        return f"sample {index} (problem {_shortened(str(problem))!r}, completion {_shortened(text)!r})"

    def _error(self, what_happened: str) -> UserError:
        return UserError(f"At step {self.step}, reward '{self.reward.name}' {what_happened}.")


def _load(spec: RewardSpec) -> _Reward:
    source, _, attribute = spec.function.rpartition(":")
    if not source or not attribute:
        raise UserError(f"Write the reward '{spec.function}' as file.py:function or module:function.")
    module = _import(source)
    function = getattr(module, attribute, None)
    if not callable(function):
        functions = [name for name, value in vars(module).items() if callable(value)]
        raise UserError(f"{source} has no function '{attribute}'.{did_you_mean(attribute, functions)}")
    if spec.options is not None:
        function = _call_factory(function, spec.function, spec.options)
    accepts, requires = _parameters(function)
    if spec.options is None and accepts is not None and not accepts & SAMPLE_ARGUMENTS:
        raise UserError(
            f"{spec.function} does not take `completions`. If it is a factory, give it `options` "
            f"({', '.join(sorted(accepts)) or 'it has none'}; write {{}} for the defaults)."
        )
    return _Reward(spec.name or attribute, spec.weight, function, accepts, requires)


def _call_factory(factory: Callable[..., Any], label: str, options: dict[str, Any]) -> Callable[..., Any]:
    accepts, requires = _parameters(factory)
    if SAMPLE_ARGUMENTS.intersection(requires):
        raise UserError(f"{label} is a reward function, not a factory. Remove its `options`.")
    for option in options:
        if accepts is not None and option not in accepts:
            hint = did_you_mean(option, accepts) or f" It has: {', '.join(sorted(accepts)) or 'none'}."
            raise UserError(f"{label} has no option '{option}'.{hint}")
    if missing := [name for name in requires if name not in options]:
        raise UserError(f"{label} needs these options too: {', '.join(missing)}.")
    try:
        function = factory(**options)
    except Exception as error:
        raise UserError(f"{label} refused its options with {_describe(error)}.") from error
    if not callable(function):
        raise UserError(f"{label} has `options`, so it must return a reward function, not {function!r:.60}.")
    return function


def _parameters(function: Callable[..., Any]) -> tuple[set[str] | None, list[str]]:
    """The keywords that a function accepts (None for any), and those that it requires."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    accepts_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return None if accepts_any else {p.name for p in named}, [p.name for p in named if p.default is p.empty]


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    path = Path(source).expanduser()
    if is_file and not path.is_file():
        hint = did_you_mean(source, map(str, path.parent.glob("*.py"))) or _shipped_hint(path.stem)
        raise UserError(f"There is no reward file {source} (working directory: {Path.cwd()}).{hint}")
    # Appended, so that a user's file can import its neighbours but never shadows an installed package.
    folder = str(path.resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        return _import_file(path.resolve()) if is_file else importlib.import_module(source)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            nearby = [file.stem for file in Path.cwd().glob("*.py")]
            hint = did_you_mean(source, nearby) or _shipped_hint(source.rpartition(".")[2])
            raise UserError(f"There is no reward module '{source}'.{hint}") from error
        raise UserError(f"Importing the reward {source} raised {_describe(error)}.") from error


def _import_file(path: Path) -> ModuleType:
    # Named by path and content: two rewards from one file share its state, and an edited file is read again.
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _shipped_hint(stem: str) -> str:
    hint = did_you_mean(stem, (file.stem for file in REWARDS.glob("*.py")))
    return hint.replace(" '", " 'rlmath.rewards.")


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the life of the process, since an async client belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


async def _awaited(output: Awaitable[Any]) -> Any:
    return await output


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def _describe(error: BaseException) -> str:
    """The error and the line that raised it, since the user gets no traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(".py")]
    is_located = frames and not isinstance(error, SyntaxError)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if is_located else ""
    return f"{type(error).__name__} ({first_line(error)}){place}"


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:40]}...{text[-40:]}"
