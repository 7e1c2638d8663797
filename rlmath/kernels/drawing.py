"""Draws a token from each row of logits, by inverting its distribution at two random numbers.

The first picks a block of the vocabulary and the second an entry in it: one running sum over a whole
vocabulary would be slow. The kernels read the logits once, and write nothing of their size.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tl, triton, use_triton

BLOCKS_A_PROGRAM = 8


def draw(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Takes fp32 [rows, vocabulary] and float64 [rows, 2]. Returns tokens and their log-probs."""
    return (draw_triton if use_triton(logits.device) else draw_torch)(logits, uniforms, temperature)


def draw_torch(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    tokens = pick(logprobs.exp(), uniforms)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    """A column of each row, as [rows, 1], in proportion to its weight."""
    size, width = weights.shape[1], _block_width(weights)
    blocks = (F.pad(weights, (0, -size % width)) if size % width else weights).unflatten(1, (-1, width))
    block = _invert_torch(blocks.sum(-1), uniforms[:, :1])
    entry = _invert_torch(blocks.gather(1, block[..., None].expand(-1, 1, width))[:, 0], uniforms[:, 1:])
    return block * width + entry


def _block_width(rows: Tensor) -> int:
    """More than the square root, so there are never more blocks than this."""
    return 1 << math.isqrt(rows.shape[1]).bit_length()


def _invert_torch(weights: Tensor, uniform: Tensor) -> Tensor:
    running = weights.double().cumsum(-1)
    return (running[:, :-1] <= uniform * running[:, -1:]).sum(-1, keepdim=True)


def draw_triton(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    (rows, size), width, logits = logits.shape, _block_width(logits), logits.contiguous()
    blocks, logprobs = triton.cdiv(size, width), logits.new_empty(rows)
    peaks, masses, tokens = *logits.new_empty(2, rows, width), logits.new_empty(rows, dtype=torch.long)
    _weigh_kernel[(rows, triton.cdiv(blocks, BLOCKS_A_PROGRAM))](
        logits, float(temperature), peaks, masses, SIZE=size, WIDTH=width, AT_ONCE=BLOCKS_A_PROGRAM
    )
    _pick_kernel[(rows,)](
        *(logits, float(temperature), peaks, masses, uniforms.contiguous(), tokens, logprobs),
        SIZE=size,
        WIDTH=width,
    )
    return tokens, logprobs


@triton.jit()
def _weigh_kernel(
    logits: tl.tensor,
    temperature: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Each block's largest logit, and its mass as measured from that."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    columns = blocks[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = tl.load(logits + row * SIZE + columns, columns < SIZE, other=float("-inf"))
    peak = tl.max(x, 1)
    # A whole block may be -inf.
    mass = tl.sum(tl.exp((x - tl.where(peak == float("-inf"), 0.0, peak)[:, None]) / temperature), 1)
    tl.store(peaks + row * WIDTH + blocks, peak, blocks * WIDTH < SIZE)
    tl.store(masses + row * WIDTH + blocks, mass, blocks * WIDTH < SIZE)


@triton.jit(do_not_specialize_on_alignment=["uniforms"])
def _pick_kernel(
    logits: tl.tensor,
    temperature: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    is_block = places * WIDTH < SIZE
    peak = tl.load(peaks + row * WIDTH + places, is_block, other=float("-inf"))
    top = tl.max(peak)
    mass = tl.load(masses + row * WIDTH + places, is_block, other=0.0) * tl.exp((peak - top) / temperature)
    first = _invert(mass, tl.load(uniforms + 2 * row), WIDTH) * WIDTH

    logits += row * SIZE
    x = tl.load(logits + first + places, first + places < SIZE, other=float("-inf"))
    token = first + _invert(tl.exp((x - tl.max(x)) / temperature), tl.load(uniforms + 2 * row + 1), WIDTH)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, (tl.load(logits + token) - top) / temperature - tl.log(tl.sum(mass)))


@triton.jit()
def _invert(weights: tl.tensor, uniform: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """However the sums round, the place has some weight. A diverged model, which has none, gets the first."""
    places, is_possible, exact = tl.arange(0, WIDTH), weights > 0, weights.to(tl.float64)
    is_past = is_possible & (tl.cumsum(exact, 0) > uniform * tl.sum(exact))
    return tl.min(tl.where(is_past, places, tl.max(tl.where(is_possible, places, 0))))
