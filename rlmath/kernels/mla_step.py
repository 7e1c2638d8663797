"""One decoding step of MLA in absorbed form: all heads attend over one paged cache of latents.

A cached token is its latent followed by the key part that heads share. The whole of it is the key, and the
latent alone is the value.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton
from rlmath.kernels.splits import attend_to_block, count_splits, merge_splits


def mla_step(
    q_latent: Tensor, q_shared: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    """Queries: [rows, heads, part]; pages: [pages, tokens, width]; table: [rows, pages]."""
    step = mla_step_triton if use_triton(pages.device) else mla_step_torch
    return step(q_latent, q_shared, pages, table, lengths, scale)


def mla_step_torch(
    q_latent: Tensor, q_shared: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    q, rank = torch.cat([q_latent, q_shared], dim=-1), q_latent.shape[-1]
    longest, page_size = int(lengths.max()), pages.shape[1]
    positions = torch.arange(longest, device=q.device)
    unwritten = positions >= lengths[:, None]
    context = pages[table[:, positions // page_size].long(), positions % page_size]
    context = context.masked_fill(unwritten[..., None], 0)
    scores = (q @ context.mT).float().masked_fill(unwritten[:, None], -torch.inf)
    return (scores * scale).softmax(-1).to(q.dtype) @ context[..., :rank]


def mla_step_triton(
    q: Tensor, q_shared: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    (rows, heads, rank), width = q.shape, pages.shape[2]
    splits = count_splits(rows, table.shape[1])
    partial = q.new_empty(rows, splits, heads, rank, dtype=q.dtype if splits == 1 else torch.float32)
    log_mass = q.new_empty(rows, splits, heads, dtype=torch.float32)
    block_heads, is_narrow = min(32, tile(heads)), q.element_size() == 2
    block_tokens, stages = (64, 3) if is_narrow and _is_roomy(q.device) else (32, 2 if is_narrow else 1)
    _step_kernel[(rows, splits, triton.cdiv(heads, block_heads))](
        q,
        q_shared,
        pages,
        table,
        lengths,
        partial,
        log_mass,
        table.stride(0),
        q.stride()[:2],
        q_shared.stride()[:2],
        SCALE=scale,
        HEADS=heads,
        RANK=rank,
        WIDTH=width,
        PAGE=pages.shape[1],
        BLOCK_H=block_heads,
        BLOCK_RANK=tile(rank),
        BLOCK_SHARED=tile(width - rank),
        BLOCK_T=block_tokens,
        num_warps=4 if is_narrow else 8,
        num_stages=stages,
    )
    return merge_splits(partial, log_mass, q.dtype)


@functools.cache
def _is_roomy(device: torch.device) -> bool:
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"] >= 2**17


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["table", "lengths"])
def _step_kernel(
    latent_queries: tl.tensor,
    shared_queries: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    partial: tl.tensor,
    log_mass: tl.tensor,
    table_stride: tl.tensor,
    latent_strides: tl.tuple,
    shared_strides: tl.tuple,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_SHARED: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Online softmax over one split of one row's context."""
    tl.static_assert(PAGE % BLOCK_T == 0)
    row, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    heads = tl.program_id(2) * BLOCK_H + tl.arange(0, BLOCK_H)
    latent, shared = tl.arange(0, BLOCK_RANK)[None, :], RANK + tl.arange(0, BLOCK_SHARED)[None, :]
    is_head = heads < HEADS

    latent_queries += row * latent_strides[0] + heads[:, None] * latent_strides[1]
    shared_queries += row * shared_strides[0] + heads[:, None] * shared_strides[1]
    q_latent = tl.load(latent_queries + latent, is_head[:, None] & (latent < RANK), other=0.0)
    q_shared = tl.load(shared_queries + (shared - RANK), is_head[:, None] & (shared < WIDTH), other=0.0)

    length = tl.load(lengths + row).to(tl.int32)
    blocks = tl.cdiv(length, BLOCK_T)
    peak = tl.full([BLOCK_H], float("-inf"), tl.float32)
    mass = tl.zeros([BLOCK_H], tl.float32)
    total = tl.zeros([BLOCK_H, BLOCK_RANK], tl.float32)
    for block in range(blocks * split // splits, blocks * (split + 1) // splits):
        start = block * BLOCK_T
        page = tl.load(table + row * table_stride + start // PAGE).to(tl.int64)
        written = start + tl.arange(0, BLOCK_T) < length
        tokens = pages + (page * PAGE + start % PAGE + tl.arange(0, BLOCK_T)[:, None]) * WIDTH
        latents = tl.load(tokens + latent, written[:, None] & (latent < RANK), other=0.0)
        shared_keys = tl.load(tokens + shared, written[:, None] & (shared < WIDTH), other=0.0)

        scores = tl.dot(q_latent, tl.trans(latents), input_precision="ieee")
        scores = tl.dot(q_shared, tl.trans(shared_keys), scores, input_precision="ieee")
        scores = tl.where(written[None, :], scores * SCALE, float("-inf"))
        peak, mass, total = attend_to_block(scores, latents, peak, mass, total)

    # A split with tokens has a mass of at least 1. An empty one gets zeros, and -inf from its peak.
    mass = tl.maximum(mass, 1.0)
    outputs = (row * splits + split) * HEADS + heads
    tl.store(log_mass + outputs, peak + tl.log(mass), is_head)
    tl.store(
        partial + outputs[:, None] * RANK + latent, total / mass[:, None], is_head[:, None] & (latent < RANK)
    )
