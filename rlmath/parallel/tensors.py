"""Tensors that may be split by rows over the processes. Reading one whole takes every process."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule)


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gather_on_first(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For an adapter, which is small: whole tensors on the first process, and nothing elsewhere."""
    gathered = {name: whole(tensor.detach()) for name, tensor in tensors.items()}
    return gathered if is_first() else {}


@dataclass(frozen=True)
class Share:
    """The rows of a tensor that this process holds."""

    rows: Tensor
    start: int
    shape: tuple[int, ...]
    """Of the whole."""
    is_split: bool
    """Then each row is on one process alone. Otherwise each process has them all."""

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        if not isinstance(tensor, DTensor):
            return cls(local(tensor), 0, tuple(tensor.shape), False)
        mesh = tensor.device_mesh
        start = min(len(tensor), mesh.get_local_rank() * -(-len(tensor) // mesh.size()))
        return cls(local(tensor), start, tuple(tensor.shape), True)

    def within(self, start: int, count: int) -> Self:
        """Where the tensor is itself the rows from `start` on of one that has `count`."""
        return replace(self, start=start + self.start, shape=(count, *self.shape[1:]), is_split=True)

    def alike(self, tensor: Tensor) -> Self:
        """For a tensor that is split in the same way, as a weight's gradient and moments are."""
        return replace(self, rows=local(tensor))

    @torch.no_grad()
    def fill(self, values: Tensor) -> None:
        """Takes the whole tensor. Of a mapped file, it reads only its own rows."""
        self.rows.copy_(self.part_of(values))

    @torch.no_grad()
    def add(self, values: Tensor) -> None:
        """Takes a whole tensor."""
        self.rows.add_(self.part_of(values).to(self.rows.device))

    def part_of(self, values: Tensor) -> Tensor:
        if values.shape != self.shape:
            raise ValueError(f"a tensor has shape {list(values.shape)}, not {list(self.shape)}")
        return values[self.start :][: len(self.rows)] if self.is_split else values

    def gather_on(self, rank: int) -> Tensor | None:
        """The whole tensor on one process. Every process calls it."""
        is_mine = rank == (dist.get_rank() if dist.is_initialized() else 0)
        if not self.is_split:
            return self.rows if is_mine else None
        spans = torch.zeros(dist.get_world_size(), 2, dtype=torch.long, device=self.rows.device)
        spans[dist.get_rank()] = torch.tensor([self.start, len(self.rows)])
        dist.all_reduce(spans)
        starts, counts = spans.T.tolist()
        # A gather takes pieces of one size.
        padded = self.rows.new_empty(max(counts), *self.shape[1:])
        padded[: len(self.rows)] = self.rows
        pieces = [torch.empty_like(padded) for _ in counts] if is_mine else None
        dist.gather(padded, pieces, rank)
        if pieces is None:
            return None
        return torch.cat(
            [pieces[each][: counts[each]] for each in sorted(range(len(counts)), key=starts.__getitem__)]
        )
