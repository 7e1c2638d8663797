"""The settings of an experiment, and the three that ship."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple

TASKS = {"palindrome": "Palindrome", "mqar": "MQAR", "stack": "Stack"}
MIXERS = {"kda": "KDA", "gdn": "GDN", "mamba2": "Mamba2"}


class Cell(NamedTuple):
    task: str
    mixer: str
    length: int
    learning_rate: float

    @property
    def name(self) -> str:
        return f"{self.task}-{self.mixer}-{self.length}-{self.learning_rate:g}"


@dataclass(frozen=True)
class Grid:
    """All that decides a result. No setting is a mixer's own."""

    device: Literal["cpu", "cuda"]
    lengths: tuple[int, ...]
    learning_rates: tuple[float, ...]
    tuning_length: int | None
    """The other lengths take the rate that did best at this one. With None, each tries every rate."""
    curve_length: int
    """Where accuracy is plotted against steps."""
    steps: int
    batch_size: int
    head_dim: int
    symbols: int
    stacks: int
    eval_every: int
    eval_batches: int = 8
    solved_accuracy: float = 0.99
    layers: int = 2
    heads: int = 2
    seed: int = 0
    tasks: tuple[str, ...] = tuple(TASKS)
    mixers: tuple[str, ...] = tuple(MIXERS)

    def arms(self) -> list[tuple[str, str, int]]:
        """Each task, mixer and length. The cheapest come first, and rivals stand side by side."""
        return [(task, mixer, n) for n, task, mixer in product(self.lengths, self.tasks, self.mixers)]


_PAPER = Grid(
    device="cuda",
    lengths=(256, 512, 1024, 2048),
    learning_rates=(5e-5, 1e-4, 5e-4, 1e-3),
    tuning_length=None,
    curve_length=1024,
    steps=20_000,
    batch_size=32,
    head_dim=128,
    symbols=128,
    stacks=64,
    eval_every=200,
)
GRIDS = {
    "cpu": Grid(
        device="cpu",
        lengths=(10, 16),
        learning_rates=(1e-2,),
        tuning_length=None,
        curve_length=16,
        steps=200,
        batch_size=32,
        head_dim=16,
        symbols=16,
        stacks=2,
        eval_every=25,
    ),
    "gpu": replace(_PAPER, tuning_length=256, steps=10_000),
    "paper": _PAPER,
}
