"""A dense layer's activation, silu(gate) * up, with gradients."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton


def dense_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Each is [rows, inner], and may be some columns of a wider matrix."""
    return (FusedDenseSwiglu.apply if use_triton(gate.device) else dense_swiglu_torch)(gate, up)


def dense_swiglu_torch(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class FusedDenseSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _launch(gate, up, None, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), grad_up = ctx.saved_tensors, grad.new_empty(grad.shape)
        return _launch(gate, up, grad.contiguous(), grad_up), grad_up


def _launch(gate: Tensor, up: Tensor, grad: Tensor | None, grad_up: Tensor | None) -> Tensor:
    rows, inner = gate.shape
    output, block = gate.new_empty(rows, inner), min(1024, tile(inner))
    _swiglu_kernel[(rows, triton.cdiv(inner, block))](
        gate, up, gate.stride(0), up.stride(0), output, grad, grad_up, INNER=inner, BLOCK=block
    )
    return output


@triton.jit()
def _swiglu_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    output: tl.tensor,
    grad: tl.tensor,
    grad_up: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Given `grad`, this is the backward pass, and `output` takes the gate's gradient."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = row * INNER + column, column < INNER
    gate = tl.load(gates + row * gate_stride + column, inside, other=0.0).to(tl.float32)
    up, opening = tl.load(ups + row * up_stride + column, inside, other=0.0), tl.sigmoid(gate)
    if grad is None:
        tl.store(output + cells, gate * opening * up, inside)
    else:
        g = tl.load(grad + cells, inside, other=0.0) * opening
        tl.store(output + cells, g * up * (1 + gate * (1 - opening)), inside)
        tl.store(grad_up + cells, g * gate, inside)
