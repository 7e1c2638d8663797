"""MLA's keys and values over packed tokens, with gradients."""

import math
from typing import Any

import torch
from torch import Tensor


def keys_and_values(expanded: Tensor, shared_key: Tensor, key_dim: int) -> tuple[Tensor, Tensor]:
    """expanded: [tokens, heads, a head's own key and then its value]; shared_key: [tokens, 1, dim]."""
    return _KeysAndValues.apply(expanded, shared_key, key_dim)


class _KeysAndValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expanded: Tensor, shared_key: Tensor, key_dim: int) -> tuple[Tensor, Tensor]:
        ctx.key_dim, (own_key, v) = key_dim, expanded.tensor_split([key_dim], dim=-1)
        return _side_by_side(own_key, shared_key.expand(-1, expanded.shape[1], -1)), v

    @staticmethod
    def backward(ctx: Any, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, Tensor, None]:
        own_key, shared_key = grad_k.tensor_split([ctx.key_dim], dim=-1)
        return _side_by_side(own_key, grad_v), shared_key.sum(1, keepdim=True), None


def _side_by_side(*parts: Tensor) -> Tensor:
    """`cat` moves strided parts one element at a time, so it is given wider elements where they align."""
    steps = (n for part in parts for n in (part.shape[-1], part.storage_offset(), *part.stride()[:-1]))
    if math.gcd(*steps) * parts[0].itemsize % 8 or any(part.stride(-1) != 1 for part in parts):
        return torch.cat(parts, dim=-1)
    return torch.cat([part.view(torch.int64) for part in parts], dim=-1).view(parts[0].dtype)
