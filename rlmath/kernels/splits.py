"""The online softmax of a decoding step. A small batch attends in splits of its context, to fill the GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from rlmath.kernels.backend import tl, triton

TARGET_PROGRAMS = 256


def count_splits(programs: int, pages: int) -> int:
    """`programs` is how many there would be without splitting."""
    return max(1, min(pages // 2, TARGET_PROGRAMS // programs))


def merge_splits(partial: Tensor, log_mass: Tensor, dtype: torch.dtype) -> Tensor:
    """partial: [rows, splits, heads, dim], each normalised alone; log_mass: [rows, splits, heads]."""
    rows, splits, heads, dim = partial.shape
    if splits == 1:
        return partial[:, 0].to(dtype)
    output = partial.new_empty(rows, heads, dim, dtype=dtype)
    _merge_kernel[(rows * heads, triton.cdiv(dim, 128))](
        partial, log_mass, output, splits, HEADS=heads, DIM=dim, BLOCK_SPLITS=16, BLOCK=128
    )
    return output


@triton.jit(do_not_specialize=["splits"])
def _merge_kernel(
    partial: tl.tensor,
    log_mass: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Online softmax over the splits of one head."""
    row, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # Finite, since the first splits may all be empty.
    peak, mass, total = (
        tl.full([], -1e30, tl.float32),
        tl.zeros([], tl.float32),
        tl.zeros([BLOCK], tl.float32),
    )
    for start in range(0, splits, BLOCK_SPLITS):
        split = start + tl.arange(0, BLOCK_SPLITS)[:, None]
        index = (row * splits + split) * HEADS + head
        logs = tl.load(log_mass + index, split < splits, other=float("-inf"))
        parts = tl.load(partial + index * DIM + column, (split < splits) & (column < DIM), other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, shrink = tl.exp(logs - new_peak), tl.exp(peak - new_peak)
        total, mass, peak = (
            total * shrink + tl.sum(weights * parts, 0),
            mass * shrink + tl.sum(weights),
            new_peak,
        )
    tl.store(output + tl.program_id(0) * DIM + column, total / mass, column < DIM)


@triton.jit()
def attend_to_block(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a split's `peak`, `mass` and `total` after one more block of tokens."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    total = tl.dot(weights.to(values.dtype), values, total * shrink[:, None], input_precision="ieee")
    return new_peak, mass * shrink + tl.sum(weights, 1), total
