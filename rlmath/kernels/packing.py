"""Sequence boundaries in a packed row of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlmath.kernels.transfer import send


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
