"""What decoding remembers. Each layer declares its part, and the cache holds them all."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 64
# Unless one layer's is larger. An update borrows the cache's memory a whole tensor at a time.
STACK_BYTES = 2**30

Stacks = dict[str, list[Tensor]]
Allocator = Callable[..., Tensor]
"""Takes a shape and a `dtype`, as `torch.empty` does."""


class Part(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Memory:
    """What one layer keeps between steps: a slot of state for a sequence, and pages of its tokens."""

    per_sequence: tuple[Part, ...] = ()
    per_token: tuple[Part, ...] = ()

    def fork(self, states: Stacks, slot: int, new_slots: Tensor, in_step_with: int) -> None:
        for part in self.per_sequence:
            copy_entry(states[part.name], slot, new_slots)

    def keep_idle(self, states: Stacks, slot: int) -> None:
        """Called in each step for the slot of the rows that only pad the batch."""


def copy_entry(stacks: list[Tensor], source: int, targets: Tensor) -> None:
    """Of a slot or a page, in every layer."""
    for stack in stacks:
        stack[:, targets] = stack[:, source, None].clone()


def largest_stack(memories: Sequence[Memory], cache_bytes: int) -> int:
    """A bound, for a cache of that size."""
    return max(STACK_BYTES, cache_bytes // min(Counter(memories).values()))


def bytes_per_sequence(memories: Sequence[Memory]) -> int:
    return sum(part.nbytes for memory in memories for part in memory.per_sequence)


def bytes_per_token(memories: Sequence[Memory]) -> int:
    return sum(part.nbytes for memory in memories for part in memory.per_token)


class Cache:
    """Layers that declare the same memory keep each part in a few stacks, which start uninitialised."""

    def __init__(self, memories: Sequence[Memory], slots: int, pages: int, empty: Allocator) -> None:
        self.layers = Counter(memories)

        def allocate(part: Part, layers: int, *counts: int) -> list[Tensor]:
            at_once = max(1, STACK_BYTES // max(1, math.prod(counts) * part.nbytes))
            sizes = (min(at_once, layers - first) for first in range(0, layers, at_once))
            return [empty((n, *counts, *part.shape), dtype=part.dtype) for n in sizes]

        kinds = self.layers.items()
        self.states = {p.name: allocate(p, n, slots) for memory, n in kinds for p in memory.per_sequence}
        """Each stack is [layers, slots, ...]."""
        self.pages = {
            p.name: allocate(p, n, pages, PAGE_SIZE) for memory, n in kinds for p in memory.per_token
        }
        """Each stack is [layers, pages, PAGE_SIZE, ...]."""

    @property
    def page_stacks(self) -> list[Tensor]:
        return list(chain(*self.pages.values()))

    @property
    def tensors(self) -> list[Tensor]:
        return [*chain(*self.states.values()), *self.page_stacks]

    def part(self, name: str, layer: int) -> Tensor:
        """`layer` counts among those of its kind."""
        stacks = self.states.get(name) or self.pages[name]
        stack, place = divmod(layer, len(stacks[0]))
        return stacks[stack][place]

    def clear_slot(self, slot: int) -> None:
        for state in chain(*self.states.values()):
            state[:, slot] = 0

    def keep_idle(self, slot: int) -> None:
        for memory in self.layers:
            memory.keep_idle(self.states, slot)

    def fork(self, slot: int, page: int, new_slots: Tensor, new_pages: Tensor, in_step_with: int) -> None:
        """Copies a prefilled slot, and the page that it will write to next. `in_step_with` is decoding."""
        for memory in self.layers:
            memory.fork(self.states, slot, new_slots, in_step_with)
        copy_entry(self.page_stacks, page, new_pages)


class Prefill(NamedTuple):
    """Where a packed forward pass leaves its state."""

    cache: Cache
    slots: Tensor
    """One per sequence."""
    cells: Tensor
    """One per token: page * PAGE_SIZE + offset."""


@dataclass(frozen=True)
class Rows:
    """The sequences that take one decoding step."""

    slots: Tensor
    ages: Tensor
    """Steps taken since the fork."""
    positions: Tensor
    lengths: Tensor
    """Tokens of context, the new one included."""
    cells: Tensor
    """Where the new token goes among the pages."""
    table: Tensor
    """[rows, pages]: each sequence's pages, in order."""


MixerStep = Callable[[Tensor, Cache, Rows], Tensor]
"""Takes one normalised token a row, and returns what to add to the residual stream."""
