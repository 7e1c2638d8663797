"""The experts' activation, silu(gate) * up * weight, with gradients."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton


def swiglu(x: Tensor, weights: Tensor) -> Tensor:
    """x: [pairs, 2 * inner], the gate first; weights: [pairs], in fp32."""
    return (FusedSwiglu.apply if use_triton(x.device) else swiglu_torch)(x, weights)


def swiglu_torch(x: Tensor, weights: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return (F.silu(gate) * up * weights[:, None]).to(x.dtype)


class FusedSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        x, weights, inner = x.contiguous(), weights.contiguous(), x.shape[1] // 2
        ctx.save_for_backward(x, weights)
        output = x.new_empty(len(x), inner)
        _kernel[(len(x),)](x, weights, output, None, None, INNER=inner, BLOCK=tile(inner))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weights = ctx.saved_tensors
        grad_x, grad_weights, inner = torch.empty_like(x), torch.empty_like(weights), grad.shape[1]
        _kernel[(len(x),)](
            x, weights, grad_x, grad.contiguous(), grad_weights, INNER=inner, BLOCK=tile(inner)
        )
        return grad_x, grad_weights


@triton.jit()
def _kernel(
    inputs: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    grad: tl.tensor,
    grad_weights: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Given `grad`, this is the backward pass, and `output` takes the inputs' gradient."""
    pair, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gates, inside = pair * 2 * INNER + column, column < INNER
    gate = tl.load(inputs + gates, inside, other=0.0).to(tl.float32)
    up = tl.load(inputs + gates + INNER, inside, other=0.0).to(tl.float32)
    weight, opening = tl.load(weights + pair), tl.sigmoid(gate)
    if grad is None:
        tl.store(output + pair * INNER + column, gate * opening * up * weight, inside)
    else:
        g = tl.load(grad + pair * INNER + column, inside, other=0.0).to(tl.float32) * opening
        tl.store(grad_weights + pair, tl.sum(g * gate * up))
        tl.store(output + gates, g * weight * up * (1 + gate * (1 - opening)), inside)
        tl.store(output + gates + INNER, g * weight * gate, inside)
