"""KDA's causal depthwise convolution and SiLU, over packed sequences or for one new token."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tl, triton, use_fla, use_triton
from rlmath.kernels.packing import Packing


def short_conv(x: Tensor, weight: Tensor, packing: Packing) -> Tensor:
    """x is [tokens, channels] and weight is [channels, width]."""
    if use_fla(x):
        from fla.modules.causal_conv1d import causal_conv1d

        y, _ = causal_conv1d(
            x[None],
            weight.float(),
            activation="silu",
            cu_seqlens=packing.offsets,
            cu_seqlens_cpu=packing.cpu_offsets,
        )
        return y.squeeze(0)
    taps = weight.float().T.contiguous()
    y = x * taps[-1]
    for lag in range(1, len(taps)):
        earlier = x.roll(lag, 0) * (packing.position >= lag)[:, None]
        y = torch.addcmul(y, earlier, taps[-1 - lag])
    return F.silu(y).to(x.dtype)


def short_conv_step(x: Tensor, weight: Tensor, tails: Tensor, slots: Tensor) -> Tensor:
    """Convolves one token a row, and shifts it into that row's tail in [slots, width - 1, channels]."""
    step = short_conv_step_triton if use_triton(x.device) else short_conv_step_torch
    return step(x, weight, tails, slots)


def short_conv_step_torch(x: Tensor, weight: Tensor, tails: Tensor, slots: Tensor) -> Tensor:
    window = torch.cat([tails[slots], x[:, None]], dim=1)
    tails[slots] = window[:, 1:]
    return F.silu((window * weight.float().T).sum(1)).to(x.dtype)


def short_conv_step_triton(x: Tensor, weight: Tensor, tails: Tensor, slots: Tensor) -> Tensor:
    rows, channels = x.shape
    y = x.new_empty(x.shape)
    block = 512
    _step_kernel[(rows, triton.cdiv(channels, block))](
        x.contiguous(), weight, tails, slots, y, CHANNELS=channels, WIDTH=weight.shape[1], BLOCK=block
    )
    return y


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _step_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    tails: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    tail = tails + tl.load(slots + row).to(tl.int64) * (WIDTH - 1) * CHANNELS + channel

    newer = tl.load(x + row * CHANNELS + channel, inside)
    total = newer.to(tl.float32) * tl.load(weight + channel * WIDTH + WIDTH - 1, inside).to(tl.float32)
    for tap in tl.static_range(WIDTH - 2, -1, -1):
        older = tl.load(tail + tap * CHANNELS, inside)
        total += older.to(tl.float32) * tl.load(weight + channel * WIDTH + tap, inside).to(tl.float32)
        # Threads may share a channel, and all must read it before one overwrites it.
        tl.debug_barrier()
        tl.store(tail + tap * CHANNELS, newer, inside)
        newer = older
    tl.store(y + row * CHANNELS + channel, total * tl.sigmoid(total), inside)
