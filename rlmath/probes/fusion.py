"""Fuses the small operations of a training step, which otherwise take half of Mamba2's time on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlmath.kernels.backend import use_triton

# Every length and mixer is compiled apart. Past this many, torch would run a method uncompiled.
MAX_VERSIONS = 64


def fused(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiles a module's method for training on a GPU. Measuring is too rare to repay a second compile."""
    compiled = torch._dynamo.config.patch(recompile_limit=MAX_VERSIONS)(torch.compile(method, dynamic=False))

    @functools.wraps(method)
    def run(module: nn.Module, x: Tensor, *others: Any) -> Tensor:
        return (compiled if use_triton(x.device) and torch.is_grad_enabled() else method)(module, x, *others)

    return run
