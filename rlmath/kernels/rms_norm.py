"""RMS normalisation in fp32, with gradients: alone, times the sigmoid of a gate, or after a residual sum."""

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


def sum_and_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The fp32 residual stream plus the update, if there is one, and that sum normalised."""
    run = FusedSumAndNorm.apply if use_triton(residual.device) else sum_and_norm_torch
    return run(residual, update, weight, epsilon, dtype)


def sum_and_norm_torch(
    residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = residual if update is None else residual + update
    return total, rms_norm_torch(total, weight, None, epsilon, dtype)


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
        grad_weight = (
            _weight_gradient(x, weight, gate, ctx.epsilon, grad) if ctx.needs_input_grad[1] else None
        )
        return grad_x, grad_weight, grad_gate, None, None


class FusedSumAndNorm(torch.autograd.Function):
    """Even with no update, it spares autograd a pass to add the stream's two gradients."""

    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        total = x = residual.contiguous()
        normed = torch.empty_like(x, dtype=dtype)
        if update is None:
            _launch(x, weight, None, epsilon, normed)
        else:
            total = torch.empty_like(x)
            _launch(x, weight, None, epsilon, normed, addend=update.contiguous(), total=total)
        ctx.save_for_backward(total, weight)
        ctx.epsilon = epsilon
        return total, normed

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        grad_x, grad_update = torch.empty_like(x), torch.empty_like(grad) if ctx.needs_input_grad[1] else None
        _launch(x, weight, None, ctx.epsilon, grad_x, grad, addend=grad_total.contiguous(), total=grad_update)
        grad_weight = (
            _weight_gradient(x, weight, None, ctx.epsilon, grad) if ctx.needs_input_grad[2] else None
        )
        return grad_x, grad_update, grad_weight, None, None


def _weight_gradient(x: Tensor, weight: Tensor, gate: Tensor | None, epsilon: float, grad: Tensor) -> Tensor:
    unscaled = torch.empty_like(x, dtype=torch.float32)
    _launch(x, torch.ones_like(weight), gate, epsilon, unscaled)
    return unscaled.mul_(grad).flatten(0, -2).sum(0)


def _launch(
    x: Tensor,
    weight: Tensor,
    gate: Tensor | None,
    epsilon: float,
    output: Tensor,
    grad: Tensor | None = None,
    grad_gate: Tensor | None = None,
    addend: Tensor | None = None,
    total: Tensor | None = None,
) -> None:
    width = len(weight)
    count, block_rows = x.numel() // width, max(1, TILE_ELEMENTS // tile(width))
    _kernel[(triton.cdiv(count, block_rows),)](
        *(x, weight, gate, epsilon, output, grad, grad_gate, addend, total, count),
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
    addend: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Given `grad`, this is the backward pass, and `output` takes the inputs' gradient.

    `addend` is added to the inputs, or in the backward pass to their gradient, and `total` takes that sum.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    cells, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    x = tl.load(inputs + cells, inside, other=0.0).to(tl.float32)
    if grad is None and addend is not None:
        x += tl.load(addend + cells, inside, other=0.0)
        tl.store(total + cells, x, inside)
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
        grad_x = (g - x * tl.sum(g * x, 1, keep_dims=True) / WIDTH) * shrink
        if addend is not None:
            grad_x += tl.load(addend + cells, inside, other=0.0)
        tl.store(output + cells, grad_x, inside)
        if total is not None:
            tl.store(total + cells, grad_x, inside)
        if gate is not None:
            tl.store(grad_gate + cells, g * x * (1 - opening), inside)
