"""Applies Transformers' RMS norm modules, which hold the weight and the epsilon."""

from typing import Any

import torch
from torch import Tensor, nn

from rlmath.kernels.rms_norm import rms_norm, sum_and_norm
from rlmath.model.layers.borrowing import borrow_parameters


class ZeroCenteredNorm(nn.Module):
    """Stands for a stock norm that scales by one plus its weight."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        borrow_parameters(self, stock)
        self.variance_epsilon = stock.eps


def gain_of(norm: Any) -> Tensor:
    weight: Any = norm.weight
    return 1 + weight.float() if isinstance(norm, ZeroCenteredNorm) else weight


def normalize(x: Tensor, norm: Any, dtype: torch.dtype, gate: Tensor | None = None) -> Tensor:
    return rms_norm(x, gain_of(norm), gate, norm.variance_epsilon, dtype)


def enter_block(
    residual: Tensor, update: Tensor | None, norm: Any, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Adds the last block's update, if given. Returns the stream, and the next block's input."""
    return sum_and_norm(residual, update, gain_of(norm), norm.variance_epsilon, dtype)
