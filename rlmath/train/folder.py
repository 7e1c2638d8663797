"""The run folder. Only the first process writes to it."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml

from rlmath.config import Recipe
from rlmath.errors import UserError

Metrics = dict[str, float]

_HEADER = "# rlmath run folder, format 1\n"
_HARMLESS_CHANGES = ("out", "steps", "eval", "checkpoint", "learner", "rollout.max_batch")
_WARM_START_INPUTS = ("seed", "model", "warm_start", "data.instruction")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser()
        self.recipe_file, self.metrics_file = path / "recipe.yaml", path / "metrics.jsonl"
        self.warm_start, self.model = path / "warm_start", path / "model"
        self.checkpoints, self.evals, self.rollouts = path / "checkpoints", path / "evals", path / "rollouts"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def evaluation(self, step: int) -> Path:
        return self.evals / f"step-{step}"

    def last_checkpoint_step(self) -> int:
        return max(_steps_in(self.checkpoints), default=0)

    def check_usable(self, recipe: Recipe) -> None:
        """Refuses to overwrite other work, or to continue it with other settings."""
        if not (self.recipe_file.is_file() and self.recipe_file.read_bytes().startswith(_HEADER.encode())):
            ours = [
                self.recipe_file,
                self.metrics_file,
                self.warm_start,
                self.model,
                self.checkpoints,
                self.evals,
                self.rollouts,
            ]
            if clash := next((path for path in ours if path.exists()), None):
                raise UserError(
                    f"{self.path} is not a run folder, and {clash} is in the way. Set another out=."
                )
            return
        step = self.last_checkpoint_step()
        if step > recipe.steps:
            raise UserError(f"{self.path} is already at step {step}. Raise steps, or set another out=.")
        if step == 0 and self.model.exists() and len(self.read_metrics()) > 1:
            raise UserError(
                f"{self.path} holds a trained model but no checkpoint to resume. Set another out=."
            )
        # Read through the schema, so that a key added since the folder was written takes its default.
        saved = Recipe.model_validate(yaml.safe_load(self.recipe_file.read_bytes()))
        changed = [
            key
            for key in _differences(saved.model_dump(), recipe.model_dump())
            if (step and not _is_under(key, _HARMLESS_CHANGES))
            or (self.warm_start.exists() and _is_under(key, _WARM_START_INPUTS))
        ]
        if changed:
            raise UserError(
                f"{self.path} holds a run with a different {', '.join(changed)}. "
                "Set another out= for a new run, or restore those settings to resume."
            )

    @contextmanager
    def claim(self, recipe: Recipe) -> Iterator[None]:
        """Locks the folder, records the recipe, and forgets what came after the last checkpoint."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise UserError(f"Another run is using {self.path}. Set another out=.") from error
        with lock:
            settings = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
            _replace(self.recipe_file, _HEADER + settings)
            step = self.last_checkpoint_step()
            kept = [row for row in self.read_metrics() if step and row["step"] <= step]
            _replace(self.metrics_file, "".join(map(_line, kept)))
            for parent in (self.evals, self.rollouts):
                for later in _steps_in(parent):
                    if later > step:
                        shutil.rmtree(parent / f"step-{later}")
            yield

    def append_metrics(self, row: Metrics) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(_line(row))

    def read_metrics(self) -> list[Metrics]:
        text = self.metrics_file.read_text(encoding="utf-8") if self.metrics_file.exists() else ""
        # What follows the last newline is nothing, or a row that a crash cut short.
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def write_rollouts(self, step: int, records: list[dict[str, Any]]) -> None:
        lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
        with atomic_folder(self.rollouts / f"step-{step}") as folder:
            (folder / "rollouts.jsonl").write_text("".join(lines), encoding="utf-8")

    def prune_checkpoints(self, keep: int) -> None:
        for step in sorted(_steps_in(self.checkpoints))[:-keep]:
            _discard(self.checkpoint(step))


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the name `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if path.exists():
            _discard(path)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _discard(folder: Path) -> None:
    """Renames first, so that a crash never leaves half a folder under a name that is trusted."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def _replace(file: Path, text: str) -> None:
    partial = file.with_name(f".{file.name}.partial")
    with partial.open("w", encoding="utf-8", newline="\n") as output:
        output.write(text)
        output.flush()
        os.fsync(output.fileno())
    partial.replace(file)


def _line(row: Metrics) -> str:
    # JSON has no NaN.
    return (
        json.dumps({key: None if v is None or not math.isfinite(v) else v for key, v in row.items()}) + "\n"
    )


def _steps_in(folder: Path) -> list[int]:
    return [
        int(match[1]) for path in folder.glob("step-*") if (match := re.fullmatch(r"step-(\d+)", path.name))
    ]


def _differences(old: Any, new: Any, key: str = "") -> list[str]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [key.lstrip(".")]
    return [
        found for name in old | new for found in _differences(old.get(name), new.get(name), f"{key}.{name}")
    ]


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)
