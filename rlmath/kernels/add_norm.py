"""What stands between two blocks in decoding: the residual sum, and the next block's RMS norm."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton


def add_norm(residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Adds to the fp32 `residual` in place, and returns it normalised, in the update's dtype."""
    step = add_norm_triton if use_triton(residual.device) else add_norm_torch
    return step(residual, update, weight, epsilon)


def add_norm_torch(residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(residual.add_(update), weight.shape, weight.float(), epsilon).to(update.dtype)


def add_norm_triton(residual: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    rows, width = residual.shape
    normed = update.new_empty(rows, width)
    _kernel[(rows,)](
        residual, update.contiguous(), weight, normed, epsilon, WIDTH=width, BLOCK=tile(width), num_warps=8
    )
    return normed


@triton.jit()
def _kernel(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    x = tl.load(residual + cells, inside, other=0.0) + tl.load(update + cells, inside, other=0.0)
    scale = tl.load(weight + column, inside).to(tl.float32) * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    # Threads may share a column, and all must read it before one overwrites it.
    tl.debug_barrier()
    tl.store(residual + cells, x, inside)
    tl.store(normed + cells, x * scale, inside)
