"""Between tokens and (token, choice) pairs. Both directions gather, so no additions collide.

`owners` is each pair's token, and `places` is [tokens, active]: each token's pairs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rlmath.kernels.backend import tl, triton, use_triton

BLOCK = 1024


def dispatch(tokens: Tensor, owners: Tensor, places: Tensor) -> Tensor:
    return _Transfer.apply(tokens, owners, places, True)


def combine(pairs: Tensor, owners: Tensor, places: Tensor) -> Tensor:
    return _Transfer.apply(pairs, owners, places, False)


class _Transfer(torch.autograd.Function):
    """Each direction is the other's transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, owners: Tensor, places: Tensor, to_pairs: bool) -> Tensor:
        # Not as saved tensors, which activation checkpointing would run the whole layer again to get.
        ctx.reverse = owners, places, not to_pairs
        if to_pairs:
            return x.index_select(0, owners)
        if use_triton(x.device):
            return sum_pairs_triton(x, places, places.shape[1])
        return x.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Transfer.apply(grad, *ctx.reverse), None, None, None


def sum_pairs_triton(
    pairs: Tensor, places: Tensor | None, active: int, extra: Tensor | None = None
) -> Tensor:
    """Without `places`, a token's pairs are adjacent. `extra` is one more term for each token."""
    tokens, width = len(pairs) // active, pairs.shape[1]
    total = pairs.new_empty(tokens, width)
    _kernel[(tokens, triton.cdiv(width, BLOCK))](
        pairs.contiguous(), places, extra, total, WIDTH=width, ACTIVE=active, BLOCK=BLOCK
    )
    return total


@triton.jit()
def _kernel(
    pairs: tl.tensor,
    places: tl.tensor,
    extra: tl.tensor,
    total: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x, inside = tl.zeros([BLOCK], tl.float32), column < WIDTH
    if extra is not None:
        x += tl.load(extra + token * WIDTH + column, inside).to(tl.float32)
    for choice in tl.static_range(ACTIVE):
        pair = token * ACTIVE + choice
        if places is not None:
            pair = tl.load(places + pair)
        x += tl.load(pairs + pair * WIDTH + column, inside).to(tl.float32)
    tl.store(total + token * WIDTH + column, x, inside)
