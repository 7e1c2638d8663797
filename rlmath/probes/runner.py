"""Runs a grid's remaining cells, several at once on a GPU, until they or the time run out."""

import logging
import time
from collections.abc import Callable
from itertools import zip_longest

import torch

from rlmath.probes.folder import Folder
from rlmath.probes.grids import Cell
from rlmath.probes.results import ready_cells
from rlmath.probes.trainer import Trainer

# Processes would take turns on a GPU, where streams overlap. This also bounds the number of saved states.
CONCURRENT_CELLS = {"cuda": 4, "cpu": 1}
SAVE_SECONDS = 30

logger = logging.getLogger(__name__)


def run_cells(folder: Folder, has_time: Callable[[], bool]) -> None:
    """`has_time` is asked once before each round."""
    device = folder.grid.device
    idle = [torch.cuda.Stream() if device == "cuda" else None for _ in range(CONCURRENT_CELLS[device])]
    active: dict[Cell, Trainer] = {}
    saved_at = time.monotonic()
    ready = ready_cells(folder.grid, folder.results)
    while ready and has_time():
        waiting = [cell for cell in ready if cell not in active]
        # Those with a saved state go first, so that states do not pile up.
        waiting.sort(key=lambda cell: not folder.state_file(cell).exists())
        for cell in waiting[: len(idle)]:
            active[cell] = _start(cell, folder, idle.pop())
        # A step of each in turn, since a full queue on one stream would block the host.
        for _ in zip_longest(*(trainer.train_round() for trainer in active.values())):
            pass
        for trainer in active.values():
            folder.record(trainer.measure())
        ready = ready_cells(folder.grid, folder.results)
        folder.keep_states(ready)
        for cell in [cell for cell in active if cell not in ready]:
            result, trainer = folder.results[cell], active.pop(cell)
            ending = result.status if result.finished else "overtaken by another rate"
            logger.info(f"{cell.name}: {ending} at step {result.steps[-1]}, peak {result.peak:.1%}")
            trainer.release()
            idle.append(trainer.stream)
        if time.monotonic() - saved_at >= SAVE_SECONDS:
            _save(active, folder)
            saved_at = time.monotonic()
    _save(active, folder)


def _start(cell: Cell, folder: Folder, stream: torch.cuda.Stream | None) -> Trainer:
    trainer = Trainer(cell, folder.grid, stream)
    if not trainer.restore(folder.load_state(cell)) and cell in folder.results:
        logger.warning(f"{folder.state_file(cell)} is missing or damaged, so that cell starts again.")
    return trainer


def _save(active: dict[Cell, Trainer], folder: Folder) -> None:
    for cell, trainer in active.items():
        folder.save_state(cell, trainer.state())
        logger.info(
            f"{cell.name}: saved at step {trainer.step}, accuracy {trainer.history[trainer.step]:.1%}"
        )
