"""Lends the cache's GPU memory to an update or an eval, by moving its contents to the host."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlmath.model.memory import free_memory
from rlmath.rollout.mapping import MappedBytes

# torch rounds a pinned allocation up to a power of two, so one for a whole tensor could waste half.
CHUNK_BYTES = 2**28


class PlainBytes:
    """Stands for `MappedBytes` on a CPU, where no graph depends on an address."""

    def __init__(self, count: int) -> None:
        self.tensor = torch.empty(count, dtype=torch.uint8)

    def take(self) -> None:
        self.tensor.untyped_storage().resize_(len(self.tensor))

    def give_up(self) -> None:
        self.tensor.untyped_storage().resize_(0)


class Parking:
    """Makes tensors, of which up to `host_bytes` can wait in host memory."""

    def __init__(self, device: torch.device, host_bytes: int) -> None:
        self._device, self._host_bytes = device, host_bytes
        self._memory: dict[Tensor, MappedBytes | PlainBytes] = {}
        self.parked: dict[Tensor, list[Tensor]] = {}

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not self._host_bytes:
            return torch.empty(shape, dtype=dtype, device=self._device)
        count = math.prod(shape) * dtype.itemsize
        memory = MappedBytes(count, self._device) if self._device.type == "cuda" else PlainBytes(count)
        tensor = memory.tensor.view(dtype).view(shape)
        self._memory[tensor] = memory
        return tensor

    def park(self, room: float) -> None:
        """Empties tensors, the largest first, until `room` bytes are free or the host can take no more."""
        for tensor in sorted(self._memory, key=lambda tensor: -tensor.nbytes):
            fits = tensor.nbytes + sum(parked.nbytes for parked in self.parked) <= self._host_bytes
            if fits and tensor not in self.parked:
                if free_memory(self._device) >= room:
                    return
                self.parked[tensor] = [
                    torch.empty(len(chunk), dtype=torch.uint8, pin_memory=tensor.is_cuda).copy_(chunk)
                    for chunk in _chunks(tensor)
                ]
                self._memory[tensor].give_up()

    def restore(self) -> None:
        torch.cuda.empty_cache()
        for tensor in list(self.parked):
            self._memory[tensor].take()
            for chunk, copy in zip(_chunks(tensor), self.parked.pop(tensor), strict=True):
                chunk.copy_(copy, non_blocking=True)


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(CHUNK_BYTES)
