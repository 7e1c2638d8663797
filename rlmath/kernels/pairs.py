"""Between tokens and (token, choice) pairs. A program serves one token, so no additions collide.

`owners` is each pair's token, and `places` is [tokens, active]: each token's pairs, with -1 for one that
another process computes.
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
        if use_triton(x.device):
            return (
                _spread_triton(x, places, len(owners))
                if to_pairs
                else sum_pairs_triton(x, places, places.shape[1])
            )
        if to_pairs:
            return x.index_select(0, owners)
        pairs = x.index_select(0, places.flatten().clamp(min=0)).unflatten(0, places.shape)
        return pairs.masked_fill_(places[..., None] < 0, 0).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Transfer.apply(grad, *ctx.reverse), None, None, None


def _spread_triton(tokens: Tensor, places: Tensor, count: int) -> Tensor:
    """Reads each token once, where a gather would read it for each of its pairs."""
    width = tokens.shape[1]
    pairs = tokens.new_empty(count, width)
    _spread_kernel[(len(tokens), triton.cdiv(width, BLOCK))](
        tokens.contiguous(), places, pairs, WIDTH=width, ACTIVE=places.shape[1], BLOCK=BLOCK
    )
    return pairs


@triton.jit()
def _spread_kernel(
    tokens: tl.tensor,
    places: tl.tensor,
    pairs: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(tokens + token * WIDTH + column, column < WIDTH)
    for choice in tl.static_range(ACTIVE):
        pair = tl.load(places + token * ACTIVE + choice)
        tl.store(pairs + pair * WIDTH + column, x, column < tl.where(pair < 0, 0, WIDTH))


def sum_pairs_triton(
    pairs: Tensor, places: Tensor | None, active: int, extra: Tensor | None = None
) -> Tensor:
    """Without `places`, a token's pairs are adjacent. `extra` is one more term for each token."""
    tokens, width = len(pairs) // active if places is None else len(places), pairs.shape[1]
    total = pairs.new_empty(tokens, width)
    _sum_kernel[(tokens, triton.cdiv(width, BLOCK))](
        pairs.contiguous(), places, extra, total, WIDTH=width, ACTIVE=active, BLOCK=BLOCK
    )
    return total


@triton.jit()
def _sum_kernel(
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
        is_there = column < tl.where(pair < 0, 0, WIDTH)
        x += tl.load(pairs + pair * WIDTH + column, is_there, other=0.0).to(tl.float32)
    tl.store(total + token * WIDTH + column, x, inside)
