"""Decays between the tokens of a chunk, as matrix products.

The decay from token j to a later token i differs by channel. As a quotient of two running products it would
overflow. So the chunk is halved again and again. At one level i and j lie in the two halves of one block,
and there the decay is that from j to the block's middle, times that from the middle to i. Neither exceeds 1,
and each belongs to one token, so one matrix product serves all the pairs of a level.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from rlmath.kernels.backend import tl, triton
from rlmath.kernels.packing import CHUNK

LEVELS = CHUNK.bit_length() - 1


@functools.cache
def span_table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """[span, i, t] is 1 if token t's decay is part of token i's: at each level, then `until` and `since`."""
    half = 2 ** torch.arange(LEVELS + 1)[:, None, None]
    i, t = torch.arange(CHUNK)[:, None], torch.arange(CHUNK)
    middle = i // (2 * half) * 2 * half + half
    to_the_middle = torch.where(i >= middle, (middle <= t) & (t <= i), (i < t) & (t < middle))
    return torch.cat([to_the_middle, (t <= i)[None]]).to(device, dtype)


@functools.cache
def meeting_table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """`meet_at` for each level, as factors."""
    half = torch.arange(CHUNK) >> torch.arange(LEVELS)[:, None]
    return ((half ^ 1)[:, :, None] == half[:, None]).to(device, dtype)


def summing_table(like: Tensor) -> Tensor:
    """Log-decays are summed from fp16, which is eight times as fine as the bf16 that they were made from."""
    return span_table(like.device, torch.float16 if like.dtype == torch.bfloat16 else like.dtype)


@triton.jit()
def span(table: tl.tensor, index: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    token = tl.arange(0, CHUNK)
    return tl.load(table + (index * CHUNK + token[:, None]) * CHUNK + token[None, :])


@triton.jit()
def base_two(log_decay: tl.tensor, table: tl.tensor) -> tl.tensor:
    return (log_decay * 1.4426950408889634).to(table.dtype.element_ty)


@triton.jit()
def decay(table: tl.tensor, index: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """Takes logs from `base_two`, as [tokens, channels]."""
    return tl.exp2(tl.dot(span(table, index, logs.shape[0]), logs))


@triton.jit()
def meet_at(level: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The pairs, in either order, that lie in the two halves of one block."""
    half = tl.arange(0, CHUNK) >> level
    return (half ^ 1)[:, None] == half[None, :]


@triton.jit()
def rows_of(
    bounds: tl.tensor, chunk: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """In [tokens * heads, width]: the chunk's first row, its rows counted from there, and which exist."""
    start, token = tl.load(bounds + chunk), tl.arange(0, CHUNK)
    return start.to(tl.int64) * HEADS + head, token * HEADS, token < tl.load(bounds + chunk + 1) - start
