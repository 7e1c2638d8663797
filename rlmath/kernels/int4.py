"""Expert matrices in 4 bits, with a bf16 scale for each group of 32 inputs.

A level from 0 to 15 stands for the weight `bf16((level - 8) * scale)`, whichever dtype computes with it.
Four neighbouring groups make a block. A 16-bit word holds the same column of each, the first group in its
lowest bits, so that one shift and mask of 32 words gives a whole group. One 64-bit word holds their scales.
A block's rows lie together, so that a tile of them is one run of memory.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tl, triton, use_triton

GROUP, BLOCK, ZERO = 32, 128, 8


class Int4Matrices(NamedTuple):
    weight: Tensor
    """[experts, blocks, outputs, 32], in int16"""
    scale: Tensor
    """[experts, blocks, outputs], in int64. Groups that only fill up the last block have a scale of zero."""
    inputs: int

    @staticmethod
    def pack(levels: Tensor, scales: Tensor) -> Int4Matrices:
        """levels: [experts, outputs, inputs]; scales: [experts, outputs, groups]."""
        inputs = levels.shape[-1]
        groups = F.pad(levels.short(), (0, -inputs % BLOCK)).unflatten(-1, (-1, 4, GROUP)).unbind(-2)
        words = groups[0] | groups[1] << 4 | groups[2] << 8 | groups[3] << 12
        scales = F.pad(scales.bfloat16(), (0, -scales.shape[-1] % 4)).contiguous()
        return Int4Matrices(
            words.transpose(1, 2).contiguous(), scales.view(torch.int64).mT.contiguous(), inputs
        )

    @staticmethod
    def join(parts: list[Int4Matrices]) -> Int4Matrices:
        words, scales, inputs = zip(*parts, strict=True)
        return Int4Matrices(torch.cat(words), torch.cat(scales), inputs[0])

    @property
    def outputs(self) -> int:
        return self.weight.shape[2]

    def some(self, experts: slice) -> Int4Matrices:
        return Int4Matrices(self.weight[experts], self.scale[experts], self.inputs)

    def unpack(self) -> tuple[Tensor, Tensor]:
        words, scales = self.weight.transpose(1, 2), self.scale.mT.flatten(1).view(torch.bfloat16)
        levels = torch.stack([(words >> shift & 15).char() for shift in (0, 4, 8, 12)], -2).flatten(-3)
        return levels[..., : self.inputs], scales.unflatten(1, (self.outputs, -1))[
            ..., : self.inputs // GROUP
        ]

    def widened(self, dtype: torch.dtype) -> Tensor:
        if use_triton(self.weight.device):
            return widen_triton(self, dtype)
        return from_levels(*self.unpack()).to(dtype)


def to_levels(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds as compressed-tensors does without calibration, in bf16 throughout."""
    groups = weight.bfloat16().unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1) / 7.5
    scales = scales.masked_fill(scales == 0, torch.finfo(scales.dtype).eps)
    return ((groups / scales[..., None]).round().clamp(-ZERO, ZERO - 1) + ZERO).char().flatten(-2), scales


def from_levels(levels: Tensor, scales: Tensor) -> Tensor:
    return ((levels - ZERO).unflatten(-1, (-1, GROUP)) * scales.bfloat16()[..., None]).flatten(-2)


def widen_triton(matrices: Int4Matrices, dtype: torch.dtype) -> Tensor:
    words, scales, inputs = matrices
    (experts, blocks, outputs), at_once = scales.shape, 64
    wide = words.new_empty(experts, outputs, inputs, dtype=dtype)
    _widen_kernel[(blocks, triton.cdiv(outputs, at_once), experts)](
        words, scales, wide, IN=inputs, OUT=outputs, AT_ONCE=at_once
    )
    return wide


@triton.jit()
def _widen_kernel(
    words: tl.tensor,
    scales: tl.tensor,
    wide: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    block, expert = tl.program_id(0), tl.program_id(2).to(tl.int64)
    rows, columns = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, 32)[None, :]
    stored = (expert * tl.num_programs(0) + block) * OUT + rows
    block_words = tl.load(words + stored * 32 + columns, rows < OUT)
    block_scales = tl.load(scales + stored, rows < OUT)
    for group in tl.static_range(4):
        ins = block * 128 + group * 32 + columns
        weights = widen_group(block_words, block_scales, group, wide.dtype.element_ty)
        tl.store(wide + (expert * OUT + rows) * IN + ins, weights, (rows < OUT) & (ins < IN))


@triton.jit()
def widen_group(words: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One group's weights, from a block's words, [rows, 32], and scales, [rows, 1]."""
    scale = (scales >> 16 * INDEX).to(tl.int16)
    if tl.bfloat16 == DTYPE:
        # Two words at a time. A level set into the bits of 128.0 reads as 128 + level, which spares a slow
        # conversion. Taking off 136 is exact. Before sm_90, fma is the only arithmetic that bf16 has.
        weights = tl.inline_asm_elementwise(
            f"""{{
            .reg .b32 pair, one, offset, nothing;
            mov.b32 one, 0x3f803f80;
            mov.b32 offset, 0xc308c308;
            mov.b32 nothing, 0x80008000;
            shr.b32 pair, $1, {4 * INDEX};
            lop3.b32 pair, pair, 0x000f000f, 0x43004300, 0xea;
            fma.rn.bf16x2 pair, pair, one, offset;
            fma.rn.bf16x2 $0, pair, $2, nothing;
            }}""",
            "=r,r,r",
            [words, scale],
            tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        # In integers, since the interpreter has neither PTX nor bf16. It rounds to the nearest even.
        levels = (words.to(tl.int32) >> 4 * INDEX) & 15
        exact = (levels - 8).to(tl.float32) * (scale.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        bits = exact.to(tl.int32, bitcast=True)
        weights = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return weights
