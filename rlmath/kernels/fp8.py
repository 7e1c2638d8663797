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

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    def some(self, experts: slice) -> Matrices:
        return Matrices(self.weight[experts], None if self.scale is None else self.scale[experts])

    def widened(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype) if self.scale is None else dequantize(self.weight, self.scale, dtype)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Scales are powers of two, so the weights that they stand for are exact in bf16, wherever applied."""
    peak = weight.abs().amax(-1).float().clamp(min=2.0**-64)
    scale = torch.ldexp(torch.ones_like(peak), torch.frexp(peak / torch.finfo(FP8).max).exponent)
    return (weight / scale[..., None]).to(FP8), scale


def dequantize(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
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
