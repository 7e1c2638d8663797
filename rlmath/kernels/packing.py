"""Sequence boundaries in a packed row of tokens."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rlmath.kernels.transfer import send

CHUNK = 64


class Chunks(NamedTuple):
    """Each sequence cut into runs of `CHUNK` tokens, of which its last may be shorter."""

    sequences: int
    total: int
    offsets: Tensor
    """Each sequence's first token, and the end."""
    bounds: Tensor
    """Each chunk's first token, and the end."""
    firsts: Tensor
    """Each sequence's first chunk."""


class Packing:
    """Describes tensors of shape [tokens, ...] that hold several non-empty sequences end to end."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        counts = torch.tensor(lengths)
        self.count, self.longest = len(lengths), max(lengths)
        self.cpu_offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
        self.offsets = send(self.cpu_offsets, device)
        sequence = torch.repeat_interleave(counts)
        position = torch.arange(len(sequence)) - self.cpu_offsets[sequence]
        self.position = send(position, device)
        self._padded_index = send(sequence * self.longest + position, device)

    @cached_property
    def chunks(self) -> Chunks:
        offsets, device = self.cpu_offsets.tolist(), self.offsets.device
        starts = [token for start, end in pairwise(offsets) for token in range(start, end, CHUNK)]
        bounds = torch.tensor([*starts, offsets[-1]], dtype=torch.int32)
        firsts = torch.searchsorted(bounds, self.cpu_offsets[:-1], out_int32=True)
        return Chunks(self.count, len(starts), self.offsets, send(bounds, device), send(firsts, device))

    def pad(self, packed: Tensor) -> Tensor:
        """[tokens, ...] to [sequences, longest, ...], with zeros on the right."""
        padded = packed.new_zeros(self.count * self.longest, *packed.shape[1:])
        return padded.index_copy(0, self._padded_index, packed).unflatten(0, (self.count, self.longest))

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._padded_index)

    def tails(self, packed: Tensor, width: int) -> Tensor:
        """Each sequence's last `width` rows, with zeros on the left of a shorter one."""
        index = self.offsets[1:, None] + torch.arange(-width, 0, device=packed.device)
        return packed[index.clamp(min=0)] * (index >= self.offsets[:-1, None])[..., None]
