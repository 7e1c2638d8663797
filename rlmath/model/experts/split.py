"""A layer's routed experts, shared out among peers. The experts stay where they are, and the tokens travel.

Each peer gathers every peer's tokens, runs its own experts on those that chose them, and gets back the sums
for its own tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmath.kernels.held_experts import apply_held
from rlmath.model.experts import matrices, routed_experts
from rlmath.model.experts.format import STACKS, stack_shape
from rlmath.parallel.peers import Peers

NO_EXPERT = -1


class SplitExperts(nn.Module):
    """Takes the place of Transformers' module, with the same attributes for the experts that it holds."""

    def __init__(self, stock: Any, peers: Peers) -> None:
        """Its stacks have only their shapes yet."""
        super().__init__()
        self.peers, self.total, self.held = peers, stock.num_experts, peers.share(stock.num_experts)
        self.num_experts, self.hidden_dim, self.intermediate_dim = (
            len(self.held),
            stock.hidden_dim,
            stock.intermediate_dim,
        )
        for stack in STACKS:
            shape = torch.empty(stack_shape(self, stack), device="meta")
            setattr(self, stack, nn.Parameter(shape, getattr(stock, stack).requires_grad))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """As `apply_experts`. Peers may have different numbers of tokens."""
        padding = self.peers.most(len(x))[0] - len(x)

        def gather(rows: Tensor, value: int = 0) -> Tensor:
            return self.peers.gather(F.pad(rows, (0, 0, 0, padding), value=value))

        parts = apply_held(
            gather(x), gather(chosen.int(), NO_EXPERT), gather(weights), self.held, *matrices(self)
        )
        # Not a slice, since FSDP2 cannot safely hang its hook on a view.
        return F.pad(self.peers.sum_back(parts), (0, 0, 0, -padding))


def split_experts(model: nn.Module) -> dict[str, SplitExperts]:
    return {name: each for name, each in routed_experts(model).items() if isinstance(each, SplitExperts)}
