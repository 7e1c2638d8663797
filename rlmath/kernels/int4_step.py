"""The inner loop of a decoding step for 4-bit experts, which are widened in registers."""

from __future__ import annotations

from rlmath.kernels.backend import tl, triton
from rlmath.kernels.int4 import widen_group


@triton.jit()
def multiply_int4(
    words: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    is_pair: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiplies an expert's `rows` and, if GATED, the rows OUT further on, by the inputs at `columns`."""
    BLOCKS: tl.constexpr = (IN + 127) // 128
    HEIGHT: tl.constexpr = (2 if GATED else 1) * OUT
    stored = expert * BLOCKS * HEIGHT + rows
    row_words, row_scales = words + stored * 32 + tl.arange(0, 32)[None, :], scales + stored
    total = tl.zeros([rows.shape[0], columns.shape[1]], tl.float32)
    up = tl.zeros([rows.shape[0], columns.shape[1]], tl.float32)
    for block in range(BLOCKS):
        block_words = tl.load(row_words + block * HEIGHT * 32)
        block_scales = tl.load(row_scales + block * HEIGHT)
        if GATED:
            up_words = tl.load(row_words + (block * HEIGHT + OUT) * 32)
            up_scales = tl.load(row_scales + block * HEIGHT + OUT)
        for group in tl.static_range(4):
            ins = block * 128 + group * 32 + tl.arange(0, 32)[:, None]
            x = tl.load(columns + ins, is_pair & (ins < IN), other=0.0)
            wide = widen_group(block_words, block_scales, group, x.dtype)
            total = tl.dot(wide, x, total, input_precision="ieee")
            if GATED:
                up = tl.dot(widen_group(up_words, up_scales, group, x.dtype), x, up, input_precision="ieee")
    return total, up
