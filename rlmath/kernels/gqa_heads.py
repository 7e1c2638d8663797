"""What precedes a decoding step's attention, in one kernel: the norms, the rotation and the cache write."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton
from rlmath.kernels.rms_norm import rms_norm_torch
from rlmath.kernels.rotation import Rotation, heads_a_program, rotate_torch, turning


class Heads(NamedTuple):
    """Each is [rows, heads, dim], and may be some columns of a wider matrix."""

    q: Tensor
    k: Tensor
    v: Tensor


class HeadNorms(NamedTuple):
    q: Tensor
    k: Tensor
    epsilon: float


def enter_heads(
    x: Heads, norms: HeadNorms | None, rotation: Rotation, positions: Tensor, pages: Tensor, cells: Tensor
) -> Tensor:
    """Writes each row's keys and values to its cell among the pages, and returns its queries."""
    enter = enter_heads_triton if use_triton(pages.device) else enter_heads_torch
    return enter(x, norms, rotation, positions, pages, cells)


def enter_heads_torch(
    x: Heads, norms: HeadNorms | None, rotation: Rotation, positions: Tensor, pages: Tensor, cells: Tensor
) -> Tensor:
    q, k, v = x
    if norms is not None:
        q = rms_norm_torch(q, norms.q, None, norms.epsilon, q.dtype)
        k = rms_norm_torch(k, norms.k, None, norms.epsilon, k.dtype)
    q, k = rotate_torch(torch.cat([q, k], dim=1), positions, rotation).tensor_split([q.shape[1]], dim=1)
    pages.flatten(0, 1)[cells] = torch.stack([k, v], dim=1)
    return q


def enter_heads_triton(
    x: Heads, norms: HeadNorms | None, rotation: Rotation, positions: Tensor, pages: Tensor, cells: Tensor
) -> Tensor:
    (rows, heads, dim), key_heads = x.q.shape, x.k.shape[1]
    queries, block_heads = x.q.new_empty(x.q.shape), heads_a_program(heads, dim)
    _heads_kernel[(rows, triton.cdiv(heads, block_heads) + triton.cdiv(key_heads, block_heads))](
        *x,
        *(stride for part in x for stride in part.stride()[:2]),
        *(norms or (None, None, None)),
        *(positions, pages, cells, queries),
        *rotation,
        PAIRS=len(rotation.speeds),
        HEADS=heads,
        KEY_HEADS=key_heads,
        DIM=dim,
        BLOCK_HEADS=block_heads,
        BLOCK=tile(dim),
        num_warps=1,
    )
    return queries


@triton.jit(do_not_specialize_on_alignment=["positions", "cells"])
def _heads_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_row_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_row_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_row_stride: tl.tensor,
    v_head_stride: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    epsilon: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    cells: tl.tensor,
    queries: tl.tensor,
    speeds: tl.tensor,
    GAIN: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row's first programs take blocks of its query heads, and the others its keys and values."""
    row, block, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    partners, cos, sin = turning(columns, tl.load(positions + row), speeds, GAIN, NEIGHBOURS, PAIRS)
    QUERY_BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    is_query = block < QUERY_BLOCKS
    heads = tl.where(is_query, block, block - QUERY_BLOCKS) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    inside = (heads < tl.where(is_query, HEADS, KEY_HEADS)) & (columns < DIM)
    if is_query:
        starts = q + row * q_row_stride + heads * q_head_stride
        turned = _norm_and_turn(starts, q_norm, epsilon, inside, columns, partners, cos, sin, DIM)
        tl.store(queries + (row * HEADS + heads) * DIM + columns, turned, inside)
    else:
        cell = pages + (tl.load(cells + row).to(tl.int64) * 2 * KEY_HEADS + heads) * DIM + columns
        values = tl.load(v + row * v_row_stride + heads * v_head_stride + columns, inside)
        starts = k + row * k_row_stride + heads * k_head_stride
        turned = _norm_and_turn(starts, k_norm, epsilon, inside, columns, partners, cos, sin, DIM)
        tl.store(cell, turned, inside)
        tl.store(cell + KEY_HEADS * DIM, values, inside)


@triton.jit()
def _norm_and_turn(
    starts: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    inside: tl.tensor,
    columns: tl.tensor,
    partners: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    own = tl.load(starts + columns, inside, other=0.0).to(tl.float32)
    partner = tl.load(starts + partners, inside, other=0.0).to(tl.float32)
    if norm is not None:
        shrink = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + epsilon)
        # Rounded here as in the packed pass, so that the sampler and the learner agree more closely.
        own = (own * shrink * tl.load(norm + columns, columns < DIM, other=0.0)).to(starts.dtype.element_ty)
        partner = (partner * shrink * tl.load(norm + partners, columns < DIM, other=0.0)).to(own.dtype)
    return own * cos + partner * sin
