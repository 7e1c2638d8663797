"""Makes sure that continuing a run continues the same run."""

import hashlib
import json
import logging
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist
from accelerate.utils import gather_object
from pydantic import BaseModel

from rlmath.errors import UserError
from rlmath.model.loading.manifest import Manifest
from rlmath.model.loading.source import ModelSource
from rlmath.parallel.failures import failing_together
from rlmath.parallel.tensors import is_first
from rlmath.prompting.format import PromptFormat
from rlmath.prompting.tasks import Task
from rlmath.prompting.tokenizer import load_tokenizer
from rlmath.recipe.reading import changed_keys
from rlmath.recipe.schema import Recipe
from rlmath.recipe.stored import as_stored
from rlmath.run.folder import RunFolder
from rlmath.storage.atomic import atomic_folder, files_in, link_file

logger = logging.getLogger(__name__)

_HARMLESS_CHANGES = (
    "out",
    "steps",
    "eval",
    "checkpoint",
    "learner",
    "trackers",
    "rollout.max_batch",
    "rollout.max_lag",
    "rollout.save_every",
)
_TRAINING_STATE = ("optimizer", "critic", "control", "in_flight", "provenance", "checksums")
_PROMPT_KEYS = ("data.system_prompt", "data.template", "data.instruction", "data.prefill", "rollout.stop")
_STARTING_MODEL_INPUTS = ("from", "seed", "model", "warm_start", *_PROMPT_KEYS)


class Provenance(BaseModel):
    """What a checkpoint was trained from."""

    recipe: Recipe
    start_fingerprint: str
    data_fingerprint: str
    step: int | None = None
    place_in_data: int | None = None
    """How many draws come before those of the next step. Format 1 has neither this nor `step`."""

    def write(self, checkpoint: Path, step: int, place_in_data: int) -> None:
        saved = self.model_copy(update={"step": step, "place_in_data": place_in_data})
        (checkpoint / "provenance.json").write_text(saved.model_dump_json(indent=2), encoding="utf-8")

    @staticmethod
    def read(checkpoint: Path) -> "Provenance":
        saved = Provenance.model_validate_json((checkpoint / "provenance.json").read_bytes())
        return saved.model_copy(update={"recipe": as_stored(saved.recipe)})

    def check_continues(self, checkpoint: Path) -> None:
        saved = Provenance.read(checkpoint)
        if self.recipe.algorithm.kl_coef and saved.start_fingerprint != self.start_fingerprint:
            raise UserError(
                f"The starting model, which is the KL reference, has changed since {checkpoint} was saved. "
                "Put the original back, or set another out=."
            )
        names_other_data = saved.recipe.data.train != self.recipe.data.train
        if saved.data_fingerprint != self.data_fingerprint and not names_other_data:
            logger.warning("The training data has changed since this checkpoint. Continuing on the new data.")
        schedule = self.recipe.optimizer.schedule
        if saved.recipe.steps != self.recipe.steps and schedule != "constant":
            logger.warning(
                f"The {schedule} schedule follows the new number of steps, so the learning rate jumps."
            )


def warn_of_another_prompt(checkpoint: Path, source: ModelSource, recipe: Recipe) -> None:
    """Of what the recipe did not change: the file of a chat template, or the data's system message."""
    manifest = Manifest.read(checkpoint)
    saved = dict(manifest.prompt_format) if manifest else {}
    old, new = (dict(PromptFormat.of(each)) for each in (Provenance.read(checkpoint).recipe, recipe))
    used = dict(source.prompt_format)
    changed = [name for name in saved if saved[name] != used[name] and old[name] == new[name]]
    if load_tokenizer(str(checkpoint)).chat_template != source.tokenizer.chat_template:
        changed.append("chat_template")
    if changed:
        logger.warning(
            f"The prompt has another {', '.join(changed)} than at this checkpoint. Continuing with it."
        )


def data_fingerprint(tasks: Sequence[Task]) -> str:
    rows = json.dumps([(task.problem.text, task.problem.answer) for task in tasks])
    return hashlib.sha256(rows.encode()).hexdigest()[:16]


def seal(checkpoint: Path) -> None:
    _write_checksums(checkpoint, [(name, _checksum(checkpoint / name)) for name in _names_in(checkpoint)])


def seal_together(checkpoint: Path) -> None:
    """Every process calls it, and reads a share of the files, which can be hundreds of gigabytes."""
    names = gather_object(_names_in(checkpoint) if is_first() else [])
    with failing_together():
        checksums = [(name, _checksum(checkpoint / name)) for name in _own_share(names)]
    checksums = gather_object(checksums)
    if is_first():
        _write_checksums(checkpoint, checksums)


def is_whole(checkpoint: Path) -> bool:
    """Every process calls it."""
    return all(gather_object([_matches_checksums(checkpoint)]))


def _matches_checksums(checkpoint: Path) -> bool:
    try:
        checksums = json.loads((checkpoint / "checksums.json").read_bytes())
        return all(_checksum(checkpoint / name) == checksums[name] for name in _own_share(list(checksums)))
    except (OSError, ValueError):
        return False


def _names_in(checkpoint: Path) -> list[str]:
    return [file.relative_to(checkpoint).as_posix() for file in files_in(checkpoint)]


def _own_share(names: list[str]) -> list[str]:
    return names[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else names


def _write_checksums(checkpoint: Path, checksums: list[tuple[str, int]]) -> None:
    (checkpoint / "checksums.json").write_text(json.dumps(dict(sorted(checksums)), indent=2))


def _checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as data:
        while block := data.read(2**24):
            crc = zlib.crc32(block, crc)
    return crc


def _last_whole_step(folder: RunFolder) -> int:
    steps = folder.checkpoint_steps()
    for step in reversed(steps):
        if is_whole(folder.checkpoint(step)):
            return step
        logger.warning(f"{folder.checkpoint(step)} is damaged.")
    if steps:
        raise UserError(f"Every checkpoint in {folder.checkpoints} is damaged. Set another out=.")
    return 0


def training_changes(old: Recipe, new: Recipe) -> list[str]:
    """The keys that differ, but for those that may change when a run resumes."""
    changed = changed_keys(_without_reward_limits(old), _without_reward_limits(new))
    return [key for key in changed if not _is_under(key, _HARMLESS_CHANGES)]


def needs_starting_model(recipe: Recipe) -> bool:
    """Otherwise a checkpoint holds every weight that training uses."""
    return recipe.algorithm.kl_coef > 0 or recipe.model.lora is not None


def resume_step(folder: RunFolder, recipe: Recipe) -> int:
    """The step to continue from. Refuses to overwrite other work, or to continue it with other settings."""
    if not folder.is_ours():
        if clashes := folder.contents():
            raise UserError(
                f"{folder.path} is not a run folder, and {clashes[0]} is in the way. Set another out=."
            )
        return 0
    step, changed = _last_whole_step(folder), []
    if recipe.from_ and folder.path.resolve() in recipe.from_.expanduser().resolve().parents:
        raise UserError(
            f"A stage is a new run, and {folder.path} holds the one it starts from. Set another out=."
        )
    if step > recipe.steps:
        raise UserError(f"{folder.path} is already at step {step}. Raise steps, or set another out=.")
    if step and step == folder.first_step():
        # A stage that has saved no step of its own may still be corrected.
        changed = ["from"] if folder.read_recipe().from_ != recipe.from_ else []
    elif step:
        changed = training_changes(Provenance.read(folder.checkpoint(step)).recipe, recipe)
    elif folder.model.exists() and len(folder.read_metrics()) > 1:
        raise UserError(f"{folder.path} holds a trained model but no checkpoint to resume. Set another out=.")
    elif folder.start.exists() or folder.warm_start.exists():
        saved = folder.read_recipe()
        changed = [key for key in changed_keys(saved, recipe) if _is_under(key, _STARTING_MODEL_INPUTS)]
    if changed:
        stage = f", with from={folder.checkpoint(step)} to go on from here" if step else ""
        raise UserError(
            f"{folder.path} holds a run with a different {', '.join(changed)}. "
            f"Restore those settings to resume, or set another out= for a new run{stage}."
        )
    lacks_warm_start = recipe.warm_start and not folder.warm_start.exists()
    if step and lacks_warm_start and (needs_starting_model(recipe) or not recipe.from_):
        raise UserError(f"{folder.warm_start} is gone, and resuming needs it. Set another out=.")
    return step


def keep_starting_model(source: ModelSource, destination: Path) -> None:
    """Hard-links another run's model or checkpoint, which that run would overwrite or prune in time."""
    assert source.manifest is not None
    original = source.adapter or Path(str(source.weights))
    manifest: Manifest = source.manifest.model_copy(deep=True)
    if manifest.base is not None and manifest.base.relative_path and source.weights:
        manifest.base.path = source.weights
        manifest.base.relative_path = os.path.relpath(source.weights, destination.resolve())
    with atomic_folder(destination) as partial:
        manifest.write(partial)
        # The recipe may name another tokenizer, which may have no chat template.
        source.tokenizer.save_pretrained(partial)
        for file in files_in(original):
            copy = partial / file.relative_to(original)
            is_template = file.suffix == ".jinja" or file.name.startswith("chat_template")
            if not (copy.exists() or is_template or file.name.startswith(_TRAINING_STATE)):
                link_file(file, copy)


def _without_reward_limits(recipe: Recipe) -> Recipe:
    """They may change, as the keys of `_HARMLESS_CHANGES` may, but lie inside a list."""
    rewards = [reward.model_copy(update={"retries": 0, "timeout": None}) for reward in recipe.rewards]
    return recipe.model_copy(update={"rewards": rewards})


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)
