"""Every check of a run that needs no device. It reads no weights into a model, and writes nothing."""

import logging
from dataclasses import dataclass
from pathlib import Path

from rlmath.errors import UserError
from rlmath.model.loading.source import ModelSource, resolve_model
from rlmath.parallel.saving import saved_files
from rlmath.recipe.schema import LoraSpec, Recipe, WarmStartSpec
from rlmath.run.folder import RunFolder
from rlmath.run.resume import resume_step
from rlmath.run.stages import Fork, find_fork
from rlmath.run.trackers import check_trackers
from rlmath.train.inputs import RunInputs, load_inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedRun:
    saved: int
    """The step of the folder's last checkpoint, or 0."""
    stamp: list[object]
    """The run folder's, from before `saved` was chosen."""
    fork: Fork | None
    """Set for a stage that has saved no step of its own."""
    source: ModelSource
    """The model at step 0 or, while the warm start is pending, before it."""
    pending_warm_start: WarmStartSpec | None
    inputs: RunInputs

    @property
    def done(self) -> int:
        """The step to continue from."""
        return self.fork.step if self.fork else self.saved


def check_run(recipe: Recipe) -> CheckedRun:
    folder = RunFolder(recipe.out)
    folder.check_can_be_made()
    stamp = folder.stamp()
    saved = resume_step(folder, recipe)
    fork = find_fork(recipe, folder, saved)
    source = starting_model(recipe, fork)
    pending = None if recipe.from_ or folder.warm_start.exists() else recipe.warm_start
    check_trackers(recipe)
    inputs = load_inputs(recipe, source, needs_warm_start=pending is not None)
    if fork and inputs.objective.advantage is None and not saved_files(fork.checkpoint, "critic"):
        raise UserError(
            f"from: {recipe.from_} has no critic for PPO to continue. "
            "Set model.path in place of from, to train a new one on its weights."
        )
    if not (saved or fork):
        _warn_of_a_checkpoint_as_model(recipe.model.path)
    return CheckedRun(saved, stamp, fork, source, pending, inputs)


def starting_model(recipe: Recipe, fork: Fork | None = None) -> ModelSource:
    """With a `fork`, it is looked for in the parent, since the stage may not have its own copy yet."""
    folder = (fork and fork.parent) or RunFolder(recipe.out)
    return resolve_model(
        folder.model_at(0, recipe), fork.lineage.seed if fork else folder.starting_seed(recipe)
    )


def warm_start_lora(recipe: Recipe, source: ModelSource) -> LoraSpec | None:
    """An adapter can do little on random weights, so a model that starts from them is warmed up whole."""
    return None if source.weights is None else recipe.model.lora


def _warn_of_a_checkpoint_as_model(path: str | None) -> None:
    if path and Path(path, "provenance.json").expanduser().is_file():
        logger.warning(
            "model.path takes only a checkpoint's weights. The optimizer, the step count and the order of "
            f"the data start again, and the KL reference moves here. To keep them, use from={path}."
        )
