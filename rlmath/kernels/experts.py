"""Routed SwiGLU experts over packed tokens, with gradients, as grouped matrix products."""

from typing import Any

import torch
from torch import Tensor

from rlmath.kernels.fp8 import Matrices
from rlmath.kernels.grouped_product import grouped_product, grouped_product_triton, prefers_triton
from rlmath.kernels.int4 import Int4Matrices
from rlmath.kernels.pairs import combine, dispatch
from rlmath.kernels.swiglu import swiglu

Stored = Matrices | Int4Matrices


def apply_experts(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Stored, down: Stored) -> Tensor:
    """x: [tokens, hidden]; chosen experts and their weights: [tokens, active]."""
    ids, order = chosen.flatten().int().sort(stable=True)
    return apply_to_pairs(x, ids, order, weights, gate_up, down)


def apply_to_pairs(
    x: Tensor, ids: Tensor, order: Tensor, weights: Tensor, gate_up: Stored, down: Stored
) -> Tensor:
    """`order` lists the (token, choice) pairs to compute, sorted by their experts, which are `ids`."""
    every_id = torch.arange(len(down.weight) + 1, device=ids.device, dtype=ids.dtype)
    bounds = torch.searchsorted(ids, every_id, out_int32=True)
    inverse = order.new_full([weights.numel()], -1).scatter_(
        0, order, torch.arange(len(order), device=ids.device)
    )
    owners, places = order // weights.shape[1], inverse.view_as(weights)

    projected = _linear(dispatch(x, owners, places), gate_up, bounds)
    return combine(
        _linear(swiglu(projected, weights.flatten().gather(0, order)), down, bounds), owners, places
    )


def _linear(x: Tensor, matrices: Stored, bounds: Tensor) -> Tensor:
    if matrices.scale is None and (matrices.weight.requires_grad or not prefers_triton(x)):
        return grouped_product(x, matrices.widened(x.dtype).mT, bounds)
    return _FrozenLinear.apply(x, matrices, bounds)


class _FrozenLinear(torch.autograd.Function):
    """Widens the matrices again for the backward pass, rather than keep a wide copy for each layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Stored, bounds: Tensor) -> Tensor:
        ctx.matrices, ctx.bounds = matrices, bounds
        ctx.product = grouped_product_triton if prefers_triton(x) else grouped_product
        return ctx.product(x, matrices.widened(x.dtype).mT, bounds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.product(grad.contiguous(), ctx.matrices.widened(grad.dtype), ctx.bounds), None, None
