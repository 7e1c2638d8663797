"""Expert matrices as they are stored: whole, or as FP8 with a scale for each row."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rlmath.kernels.backend import tl, triton, use_triton

FP8 = torch.float8_e4m3fn


class Matrices(NamedTuple):
    weight: Tensor
    """[experts, outputs, inputs]"""
    scale: Tensor | None = None
    """[experts, outputs], for an FP8 weight."""


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Scales are powers of two, so the weights that they stand for are exact in bf16, wherever applied."""
    peak = weight.abs().amax(-1).float().clamp(min=2.0**-64)
    scale = torch.ldexp(torch.ones_like(peak), torch.frexp(peak / torch.finfo(FP8).max).exponent)
    return (weight / scale[..., None]).to(FP8), scale


def dequantize(matrices: Matrices, dtype: torch.dtype) -> Tensor:
    weight, scale = matrices
    if scale is None:
        return weight.to(dtype)
    if use_triton(weight.device):
        return dequantize_triton(weight, scale, dtype)
    return weight.to(dtype) * scale[..., None].to(dtype)


def dequantize_triton(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    wide, rows, block_rows = torch.empty_like(weight, dtype=dtype), scale.numel(), 16
    _dequantize_kernel[(triton.cdiv(rows, block_rows),)](
        weight, scale, wide, rows, WIDTH=weight.shape[-1], BLOCK_ROWS=block_rows, BLOCK=256
    )
    return wide


@triton.jit()
def _dequantize_kernel(
    weight: tl.tensor,
    scale: tl.tensor,
    wide: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    scales = tl.load(scale + rows, rows < count)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        cells, inside = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
        tl.store(wide + cells, tl.load(weight + cells, inside).to(tl.float32) * scales, inside)


@triton.jit()
def widen(block: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if block.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        # Converting is slower than memory. This moves the bits, and then fixes the exponent's bias.
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, sign, bias;
            mov.b32 bias, 0x7b807b80;
            prmt.b32 low, $2, 0, 0x1404;
            prmt.b32 high, $2, 0, 0x3424;
            and.b32 sign, low, 0x80008000;
            shr.b32 low, low, 4;
            lop3.b32 low, low, 0x07f007f0, sign, 0xea;
            fma.rn.bf16x2 $0, low, bias, sign;
            and.b32 sign, high, 0x80008000;
            shr.b32 high, high, 4;
            lop3.b32 high, high, 0x07f007f0, sign, 0xea;
            fma.rn.bf16x2 $1, high, bias, sign;
            }""",
            "=r,=r,r",
            [block.to(tl.int8, bitcast=True)],
            tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    else:
        return block.to(dtype)
