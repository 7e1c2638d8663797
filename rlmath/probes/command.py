"""`rlmath probe`."""

import math
import os
import time
from dataclasses import replace
from pathlib import Path

import torch

from rlmath.errors import UserError, did_you_mean
from rlmath.probes.folder import Folder
from rlmath.probes.grids import GRIDS
from rlmath.probes.report import draw_figure, tabulate
from rlmath.probes.results import ready_cells


def run_probes(name: str, steps: int | None, seed: int, minutes: float | None, out: Path | None) -> str:
    """Runs or continues the grid of that name, draws its figure, and returns the text to print."""
    if name not in GRIDS:
        raise UserError(
            f"There is no grid '{name}'. Choose from {', '.join(GRIDS)}.{did_you_mean(name, GRIDS)}"
        )
    if steps is not None and steps < 1:
        raise UserError(f"--steps must be at least 1, not {steps}.")
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
    if minutes is not None and not minutes >= 0:
        raise UserError(f"--minutes must be 0 or more, not {minutes}.")
    deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
    grid = replace(GRIDS[name], steps=steps or GRIDS[name].steps, seed=seed)
    if grid.device == "cuda" and minutes != 0 and not torch.cuda.is_available():
        raise UserError(
            f"The grid '{name}' needs a CUDA GPU. Run `rlmath probe cpu`, or add --minutes 0 to only redraw."
        )
    folder = Folder(out.expanduser() if out else Path("runs") / f"probe-{name}", grid)
    if minutes == 0 and not folder.results_file.is_file():
        raise UserError(f"--minutes 0 only redraws, and there is no {folder.results_file}.")
    if grid.device == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        # On a model this small, threads only stall each other.
        torch.set_num_threads(1)
    with folder.claim():
        if minutes != 0:
            # Imported here, since it loads torch's compiler, which a redraw has no use for.
            from rlmath.probes.runner import run_cells

            run_cells(folder, lambda: time.monotonic() < deadline)
        draw_figure(grid, folder.results).savefig(folder.figure)
    lines = [tabulate(grid, folder.results), "", f"Wrote {folder.results_file} and {folder.figure}."]
    if ready_cells(grid, folder.results):
        lines.append("The grid is unfinished. Run it again into the same folder to continue.")
    return "\n".join(lines)
