"""What a cell measured, which cell speaks for an arm, and which cells remain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rlmath.probes.grids import Cell, Grid

Status = Literal["solved", "step limit", "diverged", "cut short"]


@dataclass(frozen=True)
class Result:
    cell: Cell
    status: Status
    steps: list[int]
    accuracy: list[float]
    """After each of `steps`."""
    parameters: int
    hardware: str

    def __post_init__(self) -> None:
        if not 0 < len(self.steps) == len(self.accuracy):
            raise ValueError("a result needs measurements, each with its step")

    @property
    def peak(self) -> float:
        return max(self.accuracy)

    @property
    def finished(self) -> bool:
        return self.status != "cut short"


Results = Mapping[Cell, Result]


def best_result(grid: Grid, results: Results, task: str, mixer: str, length: int) -> Result | None:
    """Of the learning rates so far, the first to solve the task, or else the one with the highest peak."""
    tried = [results[cell] for cell in _every_rate(grid, task, mixer, length) if cell in results]
    return max(tried, key=_merit, default=None)


def _merit(result: Result) -> tuple[bool, int, float]:
    solved = result.status == "solved"
    return solved, -result.steps[-1] if solved else 0, result.peak


def remaining_cells(grid: Grid, results: Results, task: str, mixer: str, length: int) -> list[Cell] | None:
    """An arm's cells that are still worth training, or None while it waits for its learning rate."""
    cells = _every_rate(grid, task, mixer, length)
    if grid.tuning_length is not None and length != grid.tuning_length:
        tuning = (task, mixer, grid.tuning_length)
        winner = best_result(grid, results, *tuning)
        if winner is None or remaining_cells(grid, results, *tuning):
            return None
        cells = [winner.cell._replace(length=length)]
    best = best_result(grid, results, task, mixer, length)
    # A rate that has run as long as another took to solve the task can no longer win.
    limit = best.steps[-1] if best and best.status == "solved" else math.inf
    return [
        cell
        for cell in cells
        if cell not in results or (not results[cell].finished and results[cell].steps[-1] < limit)
    ]


def ready_cells(grid: Grid, results: Results) -> list[Cell]:
    return [cell for arm in grid.arms() for cell in remaining_cells(grid, results, *arm) or []]


def is_settled(grid: Grid, results: Results, task: str, mixer: str, length: int) -> bool:
    return remaining_cells(grid, results, task, mixer, length) == []


def _every_rate(grid: Grid, task: str, mixer: str, length: int) -> list[Cell]:
    return [Cell(task, mixer, length, rate) for rate in grid.learning_rates]
