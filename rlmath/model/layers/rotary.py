"""Rotary positions. Each kind turns an `x` of [tokens, ..., dim] by its tokens' positions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlmath.kernels.rotation import Rotation, rotate

Rotate = Callable[[Tensor, Tensor], Tensor]
# The others change their frequencies with the length of the sequence.
FIXED_KINDS = ("default", "linear", "llama3", "yarn")
THETA = 10000.0


def plain_rotation(x: Tensor, positions: Tensor) -> Tensor:
    """For a model whose stock version has no positions."""
    dim = x.shape[-1]
    speeds = THETA ** (torch.arange(0, dim, 2, device=x.device) / -dim)
    return rotate(x, positions, Rotation(speeds, pairs_neighbours=True))


class Rotary(nn.Module):
    """With the frequencies of one of Transformers' rotary modules. It may turn only the first columns."""

    def __init__(self, stock: Any, pairs_neighbours: bool = False) -> None:
        super().__init__()
        self.stock, self.pairs_neighbours = stock, pairs_neighbours

    @property
    def rotation(self) -> Rotation:
        return Rotation(self.stock.inv_freq.float(), self.stock.attention_scaling, self.pairs_neighbours)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return rotate(x, positions, self.rotation)
