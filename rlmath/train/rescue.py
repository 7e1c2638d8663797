"""What a run keeps when it fails: its last finished step, and the batch that it failed on."""

import gc
import json
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from rlmath.errors import first_line
from rlmath.parallel.failures import alert_others, failing_together, is_everywhere
from rlmath.parallel.saving import shared_folder
from rlmath.parallel.tensors import is_first
from rlmath.run.folder import Metrics, RunFolder
from rlmath.storage.atomic import atomic_folder
from rlmath.train.interrupts import Stopped

_ROW = "step_metrics.json"


@contextmanager
def keeping_batch(step: int, records: Callable[[], list[dict[str, Any]]]) -> Iterator[None]:
    """An error from the block carries the records to the `Rescue` that writes them."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Stopped):
            vars(error).setdefault("failed_batch", (step, records()))
        raise


class Rescue:
    def __init__(self, folder: RunFolder, save_into: Callable[[Path, int], None]) -> None:
        """`save_into` fills the folder of a step's checkpoint. Every process calls it."""
        self._folder, self._save_into = folder, save_into
        self._unsaved: tuple[int, Metrics] | None = None

    @contextmanager
    def updating(self, step: int, metrics: Metrics) -> Iterator[None]:
        """Within this block the weights are those of no step, and are never saved."""
        self._unsaved = None
        yield
        self._unsaved = step, metrics

    def note_saved(self) -> None:
        self._unsaved = None

    @contextmanager
    def on_failure(self) -> Iterator[None]:
        """The error goes on its way, with notes of what was kept."""
        try:
            yield
        except BaseException as error:
            # The frames may hold the very memory that ran out.
            traceback.clear_frames(error.__traceback__)
            gc.collect()
            for what, keep in (("last finished step", self._keep_step), ("failing batch", self._keep_batch)):
                try:
                    keep(error)
                except Exception as second:
                    if not is_everywhere(second):
                        alert_others(second)
                    error.add_note(f"The {what} could not be saved: {first_line(second)}")
            raise

    def unrecorded_metrics(self, step: int) -> Metrics | None:
        """The metrics of a step that was saved after its update, and whose eval and row are still to come."""
        file = self._folder.checkpoint(step) / _ROW
        is_owed = is_first() and file.exists() and all(r["step"] != step for r in self._folder.read_metrics())
        return next(iter(gather_object([json.loads(file.read_bytes())] if is_owed else [])), None)

    def _keep_step(self, error: BaseException) -> None:
        if self._unsaved and is_everywhere(error):
            step, metrics = self._unsaved
            with shared_folder(self._folder.checkpoint(step)) as folder:
                if is_first():
                    (folder / _ROW).write_text(json.dumps(metrics))
                self._save_into(folder, step)
            # No process may exit sooner, since the launcher would then stop the one that writes.
            gather_object([])
            error.add_note(f"Saved step {step}. Run the same command to resume.")

    def _keep_batch(self, error: BaseException) -> None:
        batches = [vars(error)["failed_batch"]] if "failed_batch" in vars(error) else []
        if is_everywhere(error):
            with failing_together():
                self._write(gather_object(batches), error)
        elif is_first():
            self._write(batches, error)

    def _write(self, batches: list[tuple[int, list[dict[str, Any]]]], error: BaseException) -> None:
        if not batches:
            return
        file = self._folder.rollouts / f"failed-step-{batches[0][0]}" / "rollouts.jsonl"
        if is_first():
            rows = (json.dumps(row, ensure_ascii=False, default=str) for _, rows in batches for row in rows)
            with atomic_folder(file.parent) as folder:
                (folder / file.name).write_text("".join(f"{row}\n" for row in rows), "utf-8", "replace")
        error.add_note(f"The failing batch is in {file}.")
