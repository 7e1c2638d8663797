"""KDA's causal depthwise convolution and SiLU over packed sequences, with gradients."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton
from rlmath.kernels.kda_chunk import l2_normalize
from rlmath.kernels.packing import Packing

BLOCK_TOKENS, BLOCK_CHANNELS, WARPS, STAGES = 64, 1024, 4, 6


def short_conv(x: Tensor, weight: Tensor, packing: Packing, unit_dim: int = 0) -> Tensor:
    """x is [tokens, channels] and weight is [channels, width]. Heads of `unit_dim` get a length of 1."""
    run = FusedConv.apply if use_triton(x.device) else short_conv_torch
    return run(x, weight.float().T.contiguous(), packing.position, unit_dim)


def short_conv_torch(x: Tensor, taps: Tensor, position: Tensor, unit_dim: int) -> Tensor:
    y = x * taps[-1]
    for lag in range(1, len(taps)):
        y = torch.addcmul(y, x.roll(lag, 0) * (position >= lag)[:, None], taps[-1 - lag])
    y = F.silu(y)
    return (l2_normalize(y.unflatten(1, (-1, unit_dim))).flatten(1) if unit_dim else y).to(x.dtype)


class FusedConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, position: Tensor, unit_dim: int) -> Tensor:
        ctx.save_for_backward(x, taps, position)
        ctx.unit_dim = unit_dim
        return _launch(x, taps, position, unit_dim, None, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, taps, position = ctx.saved_tensors
        blocks = triton.cdiv(len(x), BLOCK_TOKENS)
        by_block = taps.new_empty(blocks, *taps.shape) if ctx.needs_input_grad[1] else None
        grad_x = _launch(x, taps, position, ctx.unit_dim, grad.contiguous(), by_block)
        return grad_x, None if by_block is None else by_block.sum(0), None, None


def _launch(
    x: Tensor, taps: Tensor, position: Tensor, unit_dim: int, grad: Tensor | None, grad_taps: Tensor | None
) -> Tensor:
    x = x if x.stride(1) == 1 else x.contiguous()
    (tokens, channels), dim, output = x.shape, unit_dim or 128, x.new_empty(x.shape)
    heads = max(1, min(BLOCK_CHANNELS, tile(channels)) // tile(dim))
    _kernel[(triton.cdiv(tokens, BLOCK_TOKENS), triton.cdiv(channels, heads * dim))](
        *(x, taps, position, grad, grad_taps, output, tokens, x.stride(0)),
        CHANNELS=channels,
        WIDTH=len(taps),
        IS_UNIT=bool(unit_dim),
        DIM=dim,
        BLOCK_T=BLOCK_TOKENS,
        BLOCK_HEADS=heads,
        BLOCK_DIM=tile(dim),
        STAGES=STAGES,
        num_warps=WARPS,
    )
    return output


@triton.jit(do_not_specialize=["count"])
def _kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    positions: tl.tensor,
    grad: tl.tensor,
    grad_taps: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_UNIT: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Walks along its tokens with the last few in registers. Each tuple is indexed by how far back it looks.

    Given `grad`, `output` takes the inputs' gradient, a few tokens late, and `grad_taps` this block's sums.
    """
    within = tl.arange(0, BLOCK_DIM)[None, :]
    channel = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]) * DIM + within
    inside, zeros = (within < DIM) & (channel < CHANNELS), tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    first = tl.program_id(0).to(tl.int64) * BLOCK_T
    end, trail = tl.minimum(first + BLOCK_T, count), 0 if grad is None else WIDTH - 1
    taps: tl.tuple = ()
    seen: tl.tuple = ()
    for lag in tl.static_range(WIDTH):
        taps += (tl.load(weight + (WIDTH - 1 - lag) * CHANNELS + channel, inside, other=0.0),)
        before = first - 1 - lag
        seen += (zeros + tl.load(inputs + before * stride + channel, _both(inside, before >= 0), other=0.0),)
    owed: tl.tuple = (zeros,) * WIDTH
    tap_sums = owed

    for token in tl.range(first, end + trail, num_stages=STAGES):
        exists = _both(inside, token < count)
        position = tl.load(positions + token, token < count, other=0)
        newest = tl.load(inputs + token * stride + channel, exists, other=0.0).to(tl.float32)
        seen = _shift(newest, seen, position, WIDTH)
        y = zeros
        for lag in tl.static_range(WIDTH):
            y += taps[lag] * seen[lag]
        opening = _sigmoid(y)
        active = y * opening
        shrink = tl.rsqrt(tl.sum(active * active, 1, keep_dims=True) + 1e-6) if IS_UNIT else 1.0
        if grad is None:
            tl.store(output + token * CHANNELS + channel, active * shrink, inside)
        else:
            g = tl.load(grad + token * CHANNELS + channel, exists, other=0.0).to(tl.float32)
            if IS_UNIT:
                g = shrink * (g - active * (shrink * shrink * tl.sum(g * active, 1, keep_dims=True)))
            g *= opening * (1 + y * (1 - opening))
            owed_now: tl.tuple = ()
            sums_now: tl.tuple = ()
            for lag in tl.static_range(WIDTH):
                owed_now += ((owed[lag - 1] if lag else zeros) + taps[lag] * tl.where(position >= lag, g, 0),)
                sums_now += (tap_sums[lag] + seen[lag] * tl.where(token < end, g, 0),)
            owed, tap_sums, done = owed_now, sums_now, token - trail
            tl.store(output + done * CHANNELS + channel, owed[WIDTH - 1], _both(inside, done >= first))

    if grad_taps is not None:
        for lag in tl.static_range(WIDTH):
            row = grad_taps + (tl.program_id(0) * WIDTH + WIDTH - 1 - lag) * CHANNELS
            tl.store(row + channel, tap_sums[lag], inside)


@triton.jit()
def _shift(newest: tl.tensor, seen: tl.tuple, position: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """What belongs to an earlier sequence becomes zero."""
    shifted: tl.tuple = (newest,)
    for lag in tl.static_range(1, WIDTH):
        shifted += (tl.where(position >= lag, seen[lag - 1], 0),)
    return shifted


@triton.jit()
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """In a third of `tl.sigmoid`'s instructions, which would set this kernel's pace."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * x))
    return root * root


@triton.jit()
def _both(mask: tl.tensor, scalar: tl.tensor) -> tl.tensor:
    # Triton's interpreter cannot take `mask & scalar`.
    return tl.where(scalar, mask, False)
