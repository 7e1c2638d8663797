"""RMS normalisation in fp32, optionally times the sigmoid of a gate, with gradients."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton

TILE_ELEMENTS = 4096


def rms_norm(x: Tensor, weight: Tensor, gate: Tensor | None, epsilon: float, dtype: torch.dtype) -> Tensor:
    run = FusedNorm.apply if use_triton(x.device) else rms_norm_torch
    return run(x, weight, gate, epsilon, dtype)


def rms_norm_torch(
    x: Tensor, weight: Tensor, gate: Tensor | None, epsilon: float, dtype: torch.dtype
) -> Tensor:
    normed = F.rms_norm(x.float(), weight.shape, weight.float(), epsilon)
    return (normed if gate is None else normed * gate.float().sigmoid()).to(dtype)


class FusedNorm(torch.autograd.Function):
    """One pass over memory each way, and it keeps only its inputs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gate: Tensor | None, epsilon: float, dtype: torch.dtype
    ) -> Tensor:
        x, gate = x.contiguous(), None if gate is None else gate.contiguous()
        ctx.save_for_backward(x, weight, gate)
        ctx.epsilon, output = epsilon, torch.empty_like(x, dtype=dtype)
        _launch(x, weight, gate, epsilon, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        grad_x, grad_gate = torch.empty_like(x), None if gate is None else torch.empty_like(gate)
        _launch(x, weight, gate, ctx.epsilon, grad_x, grad.contiguous(), grad_gate)
        if not ctx.needs_input_grad[1]:
            return grad_x, None, grad_gate, None, None
        unscaled = torch.empty_like(x, dtype=torch.float32)
        _launch(x, torch.ones_like(weight), gate, ctx.epsilon, unscaled)
        return grad_x, unscaled.mul_(grad).flatten(0, -2).sum(0), grad_gate, None, None


def _launch(
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    epsilon: float,
    output: Tensor,
    grad: Tensor | None = None,
    grad_gate: Tensor | None = None,
) -> None:
    width = len(weight)
    count, block_rows = x.numel() // width, max(1, TILE_ELEMENTS // tile(width))
    _kernel[(triton.cdiv(count, block_rows),)](
        *(x, weight, gate, epsilon, output, grad, grad_gate, count),
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK=tile(width),
        num_warps=8,
    )


@triton.jit(do_not_specialize=["count"])
def _kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    gate: tl.tensor,
    epsilon: tl.tensor,
    output: tl.tensor,
    grad: tl.tensor,
    grad_gate: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Given `grad`, this is the backward pass, and `output` takes the inputs' gradient."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    cells, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    x = tl.load(inputs + cells, inside, other=0.0).to(tl.float32)
    shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
    x *= shrink
    scale = tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
    if gate is not None:
        opening = tl.sigmoid(tl.load(gate + cells, inside, other=0.0).to(tl.float32))
        scale = scale * opening
    if grad is None:
        tl.store(output + cells, x * scale, inside)
    else:
        g = tl.load(grad + cells, inside, other=0.0).to(tl.float32) * scale
        tl.store(output + cells, (g - x * tl.sum(g * x, 1, keep_dims=True) / WIDTH) * shrink, inside)
        if gate is not None:
            tl.store(grad_gate + cells, g * x * (1 - opening), inside)
