"""What the layers of the delta rule have in common: their memory and their recurrence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlmath.kernels.kda_chunk import KERNEL_DIM, kda_chunked
from rlmath.kernels.kda_recurrence import JOURNAL_LENGTH
from rlmath.kernels.kda_step import KDAMemory
from rlmath.kernels.packing import Packing
from rlmath.kernels.short_conv import short_conv
from rlmath.model.cache import Cache, Memory, Part, Prefill, Stacks, copy_entry
from rlmath.model.layers.activations import Activations


class Journalled(Memory):
    """A step is fastest when all of its rows flush their journals together."""

    def fork(self, states: Stacks, slot: int, new_slots: Tensor, in_step_with: int) -> None:
        copy_entry(states["state"] + states["tails"], slot, new_slots)
        copy_entry(states["counts"], in_step_with, new_slots)
        # The new journals are padded with entries that change nothing: no key or correction, a decay of 1.
        padding = (torch.arange(3, device=new_slots.device) == 2).float()[:, None]
        for journal in states["journal"]:
            journal[:, new_slots] = padding

    def keep_idle(self, states: Stacks, slot: int) -> None:
        for counts in states["counts"]:
            counts[:, slot].zero_()


class DeltaLayer(nn.Module):
    conv1d: Any

    def __init__(self, cache_index: int, heads: int, dim: int) -> None:
        super().__init__()
        self.cache_index, self.head_shape = cache_index, (heads, dim)

    def memory(self, dtype: torch.dtype) -> Memory:
        heads, dim = self.head_shape
        return Journalled(
            per_sequence=(
                Part("tails", (self.conv1d.kernel_size[0] - 1, 3 * heads * dim), dtype),
                Part("state", (heads, dim, dim), torch.float32),
                Part("journal", (heads, JOURNAL_LENGTH, 3, dim), torch.float32),
                Part("counts", (heads,), torch.int32),
            )
        )

    @property
    def activations(self) -> Activations:
        heads, dim = self.head_shape
        return Activations(widest=3 * heads * dim, kept=30 * heads * max(KERNEL_DIM, dim))

    def convolve(self, projected: Sequence[Tensor], packing: Packing) -> list[Tensor]:
        """Gives q, k and v by head, the first two normalised."""
        dim, taps = self.head_shape[1], self.conv1d.weight[:, 0].split([x.shape[1] for x in projected])
        return [
            short_conv(x, weight, packing, unit_dim).unflatten(1, (-1, dim))
            for x, weight, unit_dim in zip(projected, taps, (dim, dim, 0), strict=True)
        ]

    def recur(self, inputs: list[Tensor], packing: Packing, prefill: Prefill | None) -> Tensor:
        """Takes q, k and v from `convolve`, the log-decay and beta."""
        q, k, v, log_decay, beta = inputs
        output, state = kda_chunked(q, k, v, log_decay, beta, packing, prefill is not None, are_unit=True)
        if prefill is not None and state is not None:
            self.memory_in(prefill.cache).state[prefill.slots] = state
        return output

    def memory_in(self, cache: Cache) -> KDAMemory:
        return KDAMemory(*(cache.part(name, self.cache_index) for name in KDAMemory._fields))
