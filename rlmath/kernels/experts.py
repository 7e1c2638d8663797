"""Routed SwiGLU experts over packed tokens, with gradients, as grouped matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import use_tensor_cores
from rlmath.kernels.fp8 import Matrices, dequantize


def apply_experts(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
    """x: [tokens, hidden]; chosen experts and their weights: [tokens, active]."""
    ids, order = chosen.flatten().int().sort(stable=True)
    every_id = torch.arange(len(down.weight) + 1, device=ids.device, dtype=ids.dtype)
    bounds = torch.searchsorted(ids, every_id, out_int32=True)
    owners, places = order // chosen.shape[1], order.argsort().view_as(chosen)

    gate, up = _linear(_Dispatch.apply(x, owners, places), gate_up, bounds).chunk(2, dim=-1)
    hidden = F.silu(gate) * up * weights.flatten()[order, None].to(x.dtype)
    return _Combine.apply(_linear(hidden, down, bounds), owners, places)


class _Dispatch(torch.autograd.Function):
    """Copies each token to its places among the pairs. Both directions gather, so no additions collide."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, owners: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(owners, places)
        return tokens.index_select(0, owners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Combine.apply(grad, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """Sums each token's places: the transpose of `_Dispatch`."""

    @staticmethod
    def forward(ctx: Any, pairs: Tensor, owners: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(owners, places)
        return pairs.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1, dtype=pairs.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dispatch.apply(grad, *ctx.saved_tensors), None, None


def _linear(x: Tensor, matrices: Matrices, bounds: Tensor) -> Tensor:
    if matrices.scale is None:
        return _grouped_product(x, matrices.weight.to(x.dtype).mT, bounds)
    return _Fp8Linear.apply(x, matrices, bounds)


class _Fp8Linear(torch.autograd.Function):
    """Widens the matrices again for the backward pass, rather than keep a wide copy for each layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Matrices, bounds: Tensor) -> Tensor:
        ctx.matrices, ctx.bounds = matrices, bounds
        return _grouped_product(x, dequantize(matrices, x.dtype).mT, bounds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        wide = dequantize(ctx.matrices, grad.dtype)
        return _grouped_product(grad.contiguous(), wide, ctx.bounds), None, None


def _grouped_product(x: Tensor, matrices: Tensor, bounds: Tensor) -> Tensor:
    if use_tensor_cores("Expert training", x):
        return F.grouped_mm(x, matrices, offs=bounds[1:].clone())
    groups = x.split(bounds.diff().tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices.unbind(), strict=True)])
