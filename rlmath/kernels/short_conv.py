"""KDA's causal depthwise convolution and SiLU over packed sequences, with gradients."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tl, triton, use_triton
from rlmath.kernels.packing import Packing

BLOCK_TOKENS, BLOCK_CHANNELS = 32, 128


def short_conv(x: Tensor, weight: Tensor, packing: Packing) -> Tensor:
    """x is [tokens, channels] and weight is [channels, width]."""
    run = FusedConv.apply if use_triton(x.device) else short_conv_torch
    return run(x, weight.float().T.contiguous(), packing.position)


def short_conv_torch(x: Tensor, taps: Tensor, position: Tensor) -> Tensor:
    y = x * taps[-1]
    for lag in range(1, len(taps)):
        y = torch.addcmul(y, x.roll(lag, 0) * (position >= lag)[:, None], taps[-1 - lag])
    return F.silu(y).to(x.dtype)


class FusedConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, position: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, taps, position)
        return _launch(_convolve_kernel, x, taps, position, None, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, taps, position = ctx.saved_tensors
        blocks = triton.cdiv(len(x), BLOCK_TOKENS)
        by_block = taps.new_empty(blocks, *taps.shape) if ctx.needs_input_grad[1] else None
        before_silu = _launch(_convolve_kernel, x, taps, position, grad.contiguous(), by_block)
        grad_x = _launch(_transpose_kernel, before_silu, taps, position)
        return grad_x, None if by_block is None else by_block.sum(0), None


def _launch(kernel: Any, x: Tensor, taps: Tensor, *others: Tensor | None) -> Tensor:
    (tokens, channels), output = x.shape, torch.empty_like(x)
    kernel[(triton.cdiv(tokens, BLOCK_TOKENS), triton.cdiv(channels, BLOCK_CHANNELS))](
        *(x, taps, *others, output, tokens),
        CHANNELS=channels,
        WIDTH=len(taps),
        BLOCK_T=BLOCK_TOKENS,
        BLOCK_C=BLOCK_CHANNELS,
    )
    return output


@triton.jit(do_not_specialize=["count"])
def _convolve_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    grad: tl.tensor,
    grad_taps: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Given `grad`, `output` takes the gradient before the SiLU, and `grad_taps` this block's sums."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    cells, is_channel = token * CHANNELS + channel, channel < CHANNELS
    position = tl.load(positions + token, token < count, other=-1)
    inside, y = is_channel & (position >= 0), tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for lag in tl.static_range(WIDTH):
        tap = tl.load(taps + (WIDTH - 1 - lag) * CHANNELS + channel, is_channel, other=0.0)
        y += tap * tl.load(x + cells - lag * CHANNELS, is_channel & (position >= lag), other=0.0)
    opening = tl.sigmoid(y)
    if grad is None:
        tl.store(output + cells, y * opening, inside)
    else:
        g = tl.load(grad + cells, inside, other=0.0) * opening * (1 + y * (1 - opening))
        tl.store(output + cells, g, inside)
        if grad_taps is not None:
            for lag in tl.static_range(WIDTH):
                earlier = tl.load(x + cells - lag * CHANNELS, is_channel & (position >= lag), other=0.0)
                row = grad_taps + (tl.program_id(0) * WIDTH + WIDTH - 1 - lag) * CHANNELS
                tl.store(row + channel, tl.sum(g * earlier, 0, keep_dims=True), is_channel)


@triton.jit(do_not_specialize=["count"])
def _transpose_kernel(
    grad: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    cells, is_channel = token * CHANNELS + channel, channel < CHANNELS
    total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for lag in tl.static_range(WIDTH):
        reaches_back = tl.load(positions + token + lag, token + lag < count, other=-1) >= lag
        tap = tl.load(taps + (WIDTH - 1 - lag) * CHANNELS + channel, is_channel, other=0.0)
        total += tap * tl.load(grad + cells + lag * CHANNELS, is_channel & reaches_back, other=0.0)
    tl.store(output + cells, total, is_channel & (token < count))
