"""What a chunk's own tokens decide. A program serves one head of one chunk."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rlmath.kernels.backend import tl, triton
from rlmath.kernels.kda_fused.spans import LEVELS, base_two, decay, meet_at, rows_of, summing_table
from rlmath.kernels.packing import CHUNK, Chunks

FADING = {"BLOCK": 64, "num_warps": 4}
PAIRING = {"BLOCK": 64, "num_warps": 4, "num_stages": 3}


class Faded(NamedTuple):
    q_since: Tensor
    k_since: Tensor
    k_until: Tensor
    total: Tensor
    """[chunks, heads, dim], in fp32"""


class Pairs(NamedTuple):
    """[tokens, heads, CHUNK]: each token's row of its chunk's matrix."""

    reads: Tensor
    inverse: Tensor
    """Of I + diag(beta) keys."""


def fade(q: Tensor, k: Tensor, log_decay: Tensor, chunks: Chunks, scale: float) -> Faded:
    _, heads, dim = q.shape
    q_since, k_since, k_until = (torch.empty_like(q) for _ in range(3))
    faded = Faded(q_since, k_since, k_until, log_decay.new_empty(chunks.total, heads, dim))
    _kda_fade_kernel[(chunks.total * heads * dim // FADING["BLOCK"],)](
        *(q, k, log_decay, summing_table(q), chunks.bounds, *faded, scale),
        *(heads, dim, CHUNK, LEVELS),
        **FADING,
    )
    return faded


def pair(q: Tensor, k: Tensor, log_decay: Tensor, beta: Tensor, chunks: Chunks, scale: float) -> Pairs:
    tokens, heads, dim = q.shape
    pairs = Pairs(q.new_empty(tokens, heads, CHUNK), q.new_empty(tokens, heads, CHUNK))
    _kda_pair_kernel[(chunks.total * heads,)](
        *(q, k, log_decay, beta, summing_table(q), chunks.bounds, *pairs, scale),
        *(heads, dim, CHUNK, LEVELS),
        **PAIRING,
    )
    return pairs


@triton.jit()
def _kda_fade_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    log_decays: tl.tensor,
    table: tl.tensor,
    bounds: tl.tensor,
    q_since: tl.tensor,
    k_since: tl.tensor,
    k_until: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0) // (DIM // BLOCK)
    first, rows, exists = rows_of(bounds, place // HEADS, place % HEADS, HEADS, CHUNK)
    channel = tl.program_id(0) % (DIM // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = first * DIM + (rows[:, None] * DIM + channel[None, :]), exists[:, None]
    q, k = tl.load(queries + cells, inside, other=0.0), tl.load(keys + cells, inside, other=0.0)
    log_decay = tl.load(log_decays + cells, inside, other=0.0)
    logs = base_two(log_decay, table)
    since = decay(table, LEVELS + 1, logs)
    tl.store(q_since + cells, q * since * scale, inside)
    tl.store(k_since + cells, k * since, inside)
    tl.store(k_until + cells, k * decay(table, LEVELS, logs), inside)
    tl.store(total + place * DIM + channel, tl.exp(tl.sum(log_decay, 0)))


@triton.jit()
def _kda_pair_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    table: tl.tensor,
    bounds: tl.tensor,
    reads: tl.tensor,
    inverse: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, rows, exists = rows_of(bounds, tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, HEADS, CHUNK)
    token, inside = tl.arange(0, CHUNK), exists[:, None]
    by_query, by_key = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for offset in range(0, DIM, BLOCK):
        cells = first * DIM + offset + (rows[:, None] * DIM + tl.arange(0, BLOCK)[None, :])
        q, k = tl.load(queries + cells, inside, other=0.0), tl.load(keys + cells, inside, other=0.0)
        logs = base_two(tl.load(log_decays + cells, inside, other=0.0), table)
        by_query += tl.where(token[:, None] == token[None, :], tl.dot(q, k.T), 0)
        for level in range(LEVELS):
            fading, meet = decay(table, level, logs), meet_at(level, CHUNK)
            q_faded, k_faded = (q * fading).to(q.dtype), (k * fading).to(k.dtype)
            by_query += tl.where(meet, tl.dot(q_faded, k_faded.T), 0)
            by_key += tl.where(meet, tl.dot(k_faded, k_faded.T), 0)

    cells, is_seen = (
        first * CHUNK + (rows[:, None] * CHUNK + token[None, :]),
        token[:, None] >= token[None, :],
    )
    tl.store(reads + cells, tl.where(is_seen, by_query * scale, 0), inside)
    beta = tl.load(betas + first + rows, exists, other=0.0)
    by_key = tl.where(is_seen, by_key, 0)
    tl.store(inverse + cells, _invert(by_key, beta, table.dtype.element_ty, LEVELS), inside)


@triton.jit()
def _invert(keys: tl.tensor, beta: tl.tensor, DTYPE: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """Each level joins the inverses of two halves. No entry exceeds 1, so fp16 is as good here as TF32.

    Until the end, `inverse` lacks the identity and its rows' betas, which fp16 might lose.
    """
    inverse = tl.where(meet_at(0, keys.shape[0]), -keys, 0)
    for level in tl.static_range(1, LEVELS):
        between = tl.where(meet_at(level, keys.shape[0]), keys, 0)
        between = tl.dot((inverse * beta[None, :]).to(DTYPE), between.to(DTYPE), between)
        inverse -= tl.dot(between.to(DTYPE), (beta[:, None] * inverse).to(DTYPE), between)
    token = tl.arange(0, keys.shape[0])
    return tl.where(token[:, None] == token[None, :], 1, beta[:, None] * inverse)
