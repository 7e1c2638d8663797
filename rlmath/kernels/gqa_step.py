"""One decoding step of grouped-query attention, over a paged cache of keys and values."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton
from rlmath.kernels.splits import attend_to_block, count_splits, merge_splits

# The most keys that a program reads at once, so that several programs fit an SM.
TILE_TOKENS, TILE_BYTES = 32, 2**14


def gqa_step(q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """q: [rows, heads, dim]; pages: [pages, tokens, key and value, key heads, dim]; table: [rows, pages]."""
    step = gqa_step_triton if use_triton(q.device) else gqa_step_torch
    return step(q, pages, table, lengths, scale)


def gqa_step_torch(q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Tensor:
    page_size, key_heads = pages.shape[1], pages.shape[3]
    positions = torch.arange(int(lengths.max()), device=q.device)
    is_written = positions < lengths[:, None]
    # What was never written may be NaN, which a mask does not hide, so the first token stands in for it.
    positions = positions * is_written
    cells = table.gather(1, positions // page_size).long() * page_size + positions % page_size
    k, v = pages.flatten(0, 1)[cells].permute(2, 0, 3, 1, 4)
    grouped = q.unflatten(1, (key_heads, -1))
    return F.scaled_dot_product_attention(grouped, k, v, is_written[:, None, None], scale=scale).flatten(1, 2)


def gqa_step_triton(q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Tensor:
    (rows, heads, dim), page_size, key_heads = q.shape, pages.shape[1], pages.shape[3]
    splits = count_splits(rows * key_heads, table.shape[1])
    partial = q.new_empty(rows, splits, heads, dim, dtype=q.dtype if splits == 1 else torch.float32)
    log_mass = q.new_empty(rows, splits, heads, dtype=torch.float32)
    _step_kernel[(rows * key_heads, splits)](
        q.contiguous(),
        pages,
        table,
        lengths,
        partial,
        log_mass,
        table.stride(0),
        SCALE=scale,
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        DIM=dim,
        PAGE=page_size,
        BLOCK_GROUP=tile(heads // key_heads),
        BLOCK_DIM=tile(dim),
        BLOCK_T=min(page_size, TILE_TOKENS, TILE_BYTES // q.element_size() // tile(dim)),
        num_warps=2 if dim * q.element_size() <= 256 else 4,
        # A page's number is fetched before its keys and values, so five stages give those two buffers.
        num_stages=5,
    )
    return merge_splits(partial, log_mass, q.dtype)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["table", "lengths"])
def _step_kernel(
    q: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    partial: tl.tensor,
    log_mass: tl.tensor,
    table_stride: tl.tensor,
    SCALE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Online softmax over one split of one row's context, for the queries that share one key head."""
    tl.static_assert(PAGE % BLOCK_T == 0)
    row, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    members, columns = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_DIM)[None, :]
    inside = (members < GROUP)[:, None] & (columns < DIM)
    queries = tl.load(q + (tl.program_id(0) * GROUP + members[:, None]) * DIM + columns, inside, other=0.0)

    length = tl.load(lengths + row).to(tl.int32)
    blocks = tl.cdiv(length, BLOCK_T)
    peak = tl.full([BLOCK_GROUP], float("-inf"), tl.float32)
    mass = tl.zeros([BLOCK_GROUP], tl.float32)
    total = tl.zeros([BLOCK_GROUP, BLOCK_DIM], tl.float32)
    for block in range(blocks * split // splits, blocks * (split + 1) // splits):
        positions = block * BLOCK_T + tl.arange(0, BLOCK_T)
        page = tl.load(table + row * table_stride + block * BLOCK_T // PAGE).to(tl.int64)
        cells = page * PAGE + positions[:, None] % PAGE
        first = pages + (cells * 2 * KEY_HEADS + key_head) * DIM + columns
        is_written = (positions < length)[:, None] & (columns < DIM)
        keys = tl.load(first, is_written, other=0.0)
        values = tl.load(first + KEY_HEADS * DIM, is_written, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        scores = tl.where((positions < length)[None, :], scores, float("-inf"))
        peak, mass, total = attend_to_block(scores, values, peak, mass, total)

    # Only an empty split has a mass below 1.
    mass = tl.maximum(mass, 1.0)
    outputs = ((row * splits + split) * KEY_HEADS + key_head) * GROUP + members
    tl.store(log_mass + outputs, peak + tl.log(mass), members < GROUP)
    tl.store(partial + outputs[:, None] * DIM + columns, total / mass[:, None], inside)
