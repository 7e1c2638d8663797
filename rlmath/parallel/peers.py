"""The processes of one machine that share out each layer's routed experts, and so work in step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from rlmath.parallel.watch import Abandoned

# torch 2.13 renames both.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
# Every meeting has one shape, so that word of a failure can stand in for any.
MEETING_SIZE = 4


class PeerFailed(Abandoned):
    """This process is sound. It will hear the cause from the one that is not, when they fail together."""


@dataclass(frozen=True)
class Peers:
    """Every peer must call `most`, `least`, `gather` and `sum_back` in the same order."""

    rank: int
    size: int
    group: Any = None
    host_group: Any = None
    """The same processes, for tensors in host memory. A plan has neither group."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def share(self, count: int) -> range:
        """This process's run of `count` things."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def most(self, *numbers: int) -> list[int]:
        """A meeting, at which each learns the largest of each number. It does not wait for the GPU."""
        word = torch.tensor([0, *numbers] + [0] * (MEETING_SIZE - 1 - len(numbers)))
        dist.all_reduce(word, dist.ReduceOp.MAX, self.host_group)
        failed, *largest = word.tolist()
        if failed:
            raise PeerFailed
        return largest[: len(numbers)]

    def least(self, *numbers: int) -> list[int]:
        return [-largest for largest in self.most(*(-number for number in numbers))]

    @contextmanager
    def telling_of_failure(self) -> Iterator[None]:
        """If the block raises, the others raise at their next meeting, and do not wait there for ever."""
        try:
            yield
        except PeerFailed:
            raise
        except BaseException:
            word = torch.ones(MEETING_SIZE, dtype=torch.long)
            dist.all_reduce(word, dist.ReduceOp.MAX, self.host_group, async_op=True)
            raise

    def gather(self, rows: Tensor) -> Tensor:
        """Every peer's rows, one peer after another. All must have equally many."""
        return _Exchange.apply(rows, self, True)

    def sum_back(self, rows: Tensor) -> Tensor:
        """Takes rows in the order of `gather`, and returns the peers' sum of this process's own."""
        return _Exchange.apply(rows, self, False)


class _Exchange(torch.autograd.Function):
    """Each direction is the other's transpose."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, peers: Peers, gathers: bool) -> Tensor:
        ctx.reverse = peers, not gathers
        result = rows.new_empty(len(rows) * peers.size if gathers else len(rows) // peers.size, rows.shape[1])
        (all_gather if gathers else reduce_scatter)(result, rows.contiguous(), group=peers.group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Exchange.apply(grad, *ctx.reverse), None, None
