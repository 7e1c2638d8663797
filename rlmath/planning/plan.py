"""Puts a plan together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlmath.errors import UserError
from rlmath.model.decoder import Decoder
from rlmath.model.experts import UNPACKED
from rlmath.model.memory import GIB
from rlmath.planning.budget import Budget, Shapes, gpus_per_machine, make_budget
from rlmath.planning.cards import Card
from rlmath.planning.costs import Times, disk_bytes, times
from rlmath.planning.preview import Trial, try_rewards
from rlmath.planning.remedies import find_remedies
from rlmath.recipe.reading import load_recipe
from rlmath.recipe.schema import LoraSpec, Recipe
from rlmath.run.stages import fixed_by_a_checkpoint, with_own_defaults
from rlmath.train.checks import CheckedRun, check_run, warm_start_lora


@dataclass(frozen=True)
class Plan:
    """Its fields are the keys of `rlmath plan --json`, which `docs/planning.md` describes."""

    prompt: str
    stop: list[str]
    problems: int
    dropped: dict[str, int]
    benchmarks: dict[str, int]
    trials: dict[str, Trial]
    gpu: str
    gpus: int
    launch: str
    is_measured: bool
    card_gib: float
    sampling_gib: dict[str, float]
    updating_gib: dict[str, float]
    peak_gib: float
    sequences: int
    disk_gib: dict[str, float]
    steps: int
    times: list[Times]
    fits: bool
    obstacle: str | None
    remedies: list[str]


def make_plan(name: str, overrides: Sequence[str], card: Card, gpus: int) -> Plan:
    recipe = with_own_defaults(load_recipe(name, overrides))
    run = check_run(recipe)
    sizer = _Sizer(run)
    shapes, budget = sizer.shapes(recipe, recipe.model.lora, gpus), sizer.budget(recipe, card, gpus)
    prompt, trials = try_rewards(recipe, run.source, run.inputs)

    def fits(changes: list[str], card: Card, gpus: int) -> bool:
        try:
            changed = load_recipe(name, [*overrides, *" ".join(changes).split()])
            is_refused = run.done and fixed_by_a_checkpoint(recipe, changed)
            return not (is_refused or sizer.budget(changed, card, gpus).obstacle)
        except UserError:
            return False  # These changes do not go together, or not with this model.

    is_timed = isinstance(shapes.network, Decoder) and not budget.obstacle
    return Plan(
        prompt=prompt,
        stop=list(recipe.rollout.stop),
        problems=len(run.inputs.tasks),
        dropped={reason: count for reason, count in run.inputs.dropped.items() if count},
        benchmarks={benchmark.name: len(benchmark.tasks) for benchmark in run.inputs.benchmarks},
        trials=trials,
        gpu=card.name,
        gpus=gpus,
        launch="FSDP2" if shapes.is_sharded else "DDP" if gpus > 1 else "one process",
        is_measured=card.is_measured,
        card_gib=card.gib,
        sampling_gib=_in_gib(budget.sampling),
        updating_gib=_in_gib(budget.updating),
        peak_gib=budget.peak / GIB,
        sequences=budget.sequences,
        disk_gib=_in_gib(disk_bytes(shapes, recipe)),
        steps=recipe.steps - run.done,
        times=times(shapes, budget, recipe, run.inputs, card, gpus, run.done) if is_timed else [],
        fits=not budget.obstacle,
        obstacle=budget.obstacle,
        remedies=find_remedies(recipe, card, gpus, fits) if budget.obstacle else [],
    )


class _Sizer:
    """Budgets for variations of one run. It builds each variation's model once."""

    def __init__(self, run: CheckedRun) -> None:
        self.run = run
        self._shapes: dict[str, Shapes] = {}

    def shapes(self, recipe: Recipe, lora: LoraSpec | None, gpus: int) -> Shapes:
        source = self.run.source.with_experts(recipe.model.experts)
        settings = (
            source if lora else replace(source, experts=UNPACKED),
            lora,
            recipe.model.dtype,
            gpus_per_machine(gpus),
        )
        if (key := repr((settings[0].experts, *settings[1:]))) not in self._shapes:
            self._shapes[key] = Shapes.of(*settings)
        return self._shapes[key]

    def budget(self, recipe: Recipe, card: Card, gpus: int) -> Budget:
        shapes, tasks = self.shapes(recipe, recipe.model.lora, gpus), self.run.inputs.tasks
        budget = make_budget(shapes, recipe, tasks, card, gpus)
        try:
            shapes.source.experts.check_card(card.name, card.capability)
        except UserError:
            return replace(budget, obstacle=f"it cannot compute with {shapes.source.experts.name} experts")
        if self.run.pending_warm_start and warm_start_lora(recipe, self.run.source) != recipe.model.lora:
            whole = make_budget(self.shapes(recipe, None, gpus), recipe, tasks, card, gpus)
            if whole.obstacle:
                return replace(whole, obstacle=f"the warm start trains every weight, and {whole.obstacle}")
        return budget


def _in_gib(parts: dict[str, float]) -> dict[str, float]:
    return {name: size / GIB for name, size in parts.items() if size}
