"""Turns pairs of columns by angles that grow with the token's position, with gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton

# What one warp turns. Its threads each work out their own cosines, so more warps would only repeat that.
TILE_ELEMENTS = 1024


class Rotation(NamedTuple):
    speeds: Tensor
    """[pairs], in fp32: radians a position. Columns past the pairs stay as they are."""
    gain: float = 1.0
    pairs_neighbours: bool = False
    """Otherwise the first half of the turned columns pairs with the second."""


def rotate(x: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    """x: [tokens, dim] or [tokens, heads, dim]."""
    return (FusedRotation.apply if use_triton(x.device) else rotate_torch)(x, positions, rotation)


def rotate_torch(x: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    speeds, gain, pairs_neighbours = rotation
    angles = positions.view(-1, *[1] * (x.dim() - 1)) * speeds
    cos, sin = gain * angles.cos(), gain * angles.sin()
    paired, rest = x.tensor_split([2 * len(speeds)], dim=-1)
    if pairs_neighbours:
        even, odd = paired[..., 0::2], paired[..., 1::2]
        turned = [torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)]
    else:
        first, second = paired.chunk(2, dim=-1)
        turned = [(first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)]
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)


class FusedRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
        ctx.positions, ctx.rotation = positions, rotation
        return _launch(x, positions, rotation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _launch(grad, -ctx.positions, ctx.rotation), None, None


def heads_a_program(heads: int, dim: int) -> int:
    return min(triton.next_power_of_2(heads), max(1, TILE_ELEMENTS // tile(dim)))


def _launch(x: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    by_head = (x if x.stride(-1) == 1 else x.contiguous()).view(len(x), -1, x.shape[-1])
    (tokens, heads, dim), output = by_head.shape, x.new_empty(x.shape)
    block_heads = heads_a_program(heads, dim)
    _turn_kernel[(tokens, triton.cdiv(heads, block_heads))](
        *(by_head, *by_head.stride()[:2], positions, output, *rotation),
        PAIRS=len(rotation.speeds),
        HEADS=heads,
        DIM=dim,
        BLOCK_HEADS=block_heads,
        BLOCK=tile(dim),
        num_warps=1,
    )
    return output


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _turn_kernel(
    inputs: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    speeds: tl.tensor,
    GAIN: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    partners, cos, sin = turning(columns, tl.load(positions + token), speeds, GAIN, NEIGHBOURS, PAIRS)
    starts, inside = inputs + token * token_stride + heads * head_stride, (heads < HEADS) & (columns < DIM)
    turned = tl.load(starts + columns, inside) * cos + tl.load(starts + partners, inside) * sin
    tl.store(output + (token * HEADS + heads) * DIM + columns, turned, inside)


@triton.jit()
def turning(
    columns: tl.tensor,
    position: tl.tensor,
    speeds: tl.tensor,
    GAIN: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each column's partner, and the weights that the column and its partner have in the result."""
    if NEIGHBOURS:
        pair, is_first, partners = columns // 2, columns % 2 == 0, columns ^ 1
    else:
        pair, is_first, partners = columns % PAIRS, columns < PAIRS, (columns + PAIRS) % (2 * PAIRS)
    turns = columns < 2 * PAIRS
    angles = position.to(tl.float32) * tl.load(speeds + pair, turns, other=0.0)
    cos, sin = tl.where(turns, GAIN * tl.cos(angles), 1.0), GAIN * tl.sin(angles)
    return partners, cos, tl.where(is_first, -sin, sin)
