"""Carries a state from chunk to chunk. A program serves some values of one head of one sequence.

Tiles are transposed, as [value, key] and [value, token]. What a step has just computed is then always the
left operand of a product, which tensor cores take from registers.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rlmath.kernels.backend import tl, triton
from rlmath.kernels.kda_fused.within import Faded, Pairs
from rlmath.kernels.packing import CHUNK, Chunks

OUTPUTS = {"BLOCK": 128, "num_warps": 8, "num_stages": 2}
STATES = {"BLOCK": 64, "num_warps": 4, "num_stages": 3}
GRADIENTS = {"BLOCK": 128, "num_warps": 8, "num_stages": 2}


def outputs(
    faded: Faded,
    pairs: Pairs,
    v: Tensor,
    beta: Tensor,
    chunks: Chunks,
    corrections: Tensor | None,
    want_state: bool,
) -> tuple[Tensor, Tensor | None]:
    """Also fills `corrections`."""
    _, heads, dim = v.shape
    output = torch.empty_like(v)
    last = faded.total.new_empty(chunks.sequences, heads, dim, dim) if want_state else None
    _launch(_kda_outputs_kernel, OUTPUTS, v, chunks, *faded, *pairs, beta, v, output, corrections, last)
    return output, last


def states(faded: Faded, corrections: Tensor, chunks: Chunks) -> Tensor:
    """[chunks, heads, value, key]: the state that each chunk starts from.

    No feedback damps an error here, so these must be the very corrections that `outputs` multiplied by.
    """
    found = corrections.new_empty(*faded.total.shape, corrections.shape[-1])
    _launch(_kda_states_kernel, STATES, corrections, chunks, faded.k_until, faded.total, corrections, found)
    return found


def gradients(
    faded: Faded, pairs: Pairs, grad: Tensor, beta: Tensor, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    """Those of v, and of the state that each chunk ends with."""
    found = torch.empty_like(grad), grad.new_empty(*faded.total.shape, grad.shape[-1])
    _launch(_kda_gradients_kernel, GRADIENTS, grad, chunks, *faded, *pairs, beta, grad, *found)
    return found


def _launch(
    kernel: triton.JITFunction, tiles: dict[str, int], like: Tensor, chunks: Chunks, *tensors: Tensor | None
) -> None:
    _, heads, dim = like.shape
    grid = (chunks.sequences * heads * dim // tiles["BLOCK"],)
    kernel[grid](*tensors, chunks.offsets, chunks.firsts, heads, dim, CHUNK, **tiles)


@triton.jit()
def _share(
    offsets: tl.tensor, firsts: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's head and values, and its sequence's first chunk, first token and length."""
    place = tl.program_id(0) // (DIM // BLOCK)
    sequence, value = place // HEADS, tl.program_id(0) % (DIM // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(offsets + sequence)
    length = tl.load(offsets + sequence + 1) - start
    return place % HEADS, value[:, None], tl.load(firsts + sequence).to(tl.int64), start.to(tl.int64), length


@triton.jit()
def _rows(
    tensor: tl.tensor, first: tl.tensor, exists: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    cells = tl.arange(0, exists.shape[0])[:, None] * (HEADS * WIDTH) + tl.arange(0, WIDTH)[None, :]
    return tl.load(tensor + first * WIDTH + cells, exists[:, None], other=0.0)


@triton.jit()
def _kda_outputs_kernel(
    q_since: tl.tensor,
    k_since: tl.tensor,
    k_until: tl.tensor,
    totals: tl.tensor,
    reads: tl.tensor,
    inverse: tl.tensor,
    betas: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    corrections: tl.tensor,
    last: tl.tensor,
    offsets: tl.tensor,
    firsts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, value, first_chunk, start, length = _share(offsets, firsts, HEADS, DIM, BLOCK)
    token, key = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    narrow: tl.constexpr = values.dtype.element_ty
    state, cells = tl.zeros([BLOCK, DIM], tl.float32), token[None, :] * (HEADS * DIM) + value
    for chunk in range(tl.cdiv(length, CHUNK)):
        first, exists = (start + chunk * CHUNK) * HEADS + head, token < length - chunk * CHUNK
        beta, seen = tl.load(betas + first + token * HEADS, exists, other=0.0)[None, :], state.to(narrow)
        error = tl.load(values + first * DIM + cells, exists[None, :], other=0.0).to(tl.float32)
        error -= tl.dot(seen, _rows(k_since, first, exists, HEADS, DIM).T)
        output = tl.dot(seen, _rows(q_since, first, exists, HEADS, DIM).T)
        correction = tl.dot((error * beta).to(narrow), _rows(inverse, first, exists, HEADS, CHUNK).T).to(
            narrow
        )
        output = tl.dot(correction, _rows(reads, first, exists, HEADS, CHUNK).T, output)
        state *= tl.load(totals + ((first_chunk + chunk) * HEADS + head) * DIM + key)
        state = tl.dot(correction, _rows(k_until, first, exists, HEADS, DIM), state)
        tl.store(outputs + first * DIM + cells, output, exists[None, :])
        if corrections is not None:
            tl.store(corrections + first * DIM + cells, correction, exists[None, :])
    if last is not None:
        place = tl.program_id(0).to(tl.int64) // (DIM // BLOCK)
        tl.store(last + place * DIM * DIM + (value * DIM + key), state)


@triton.jit()
def _kda_states_kernel(
    k_until: tl.tensor,
    totals: tl.tensor,
    corrections: tl.tensor,
    states: tl.tensor,
    offsets: tl.tensor,
    firsts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, value, first_chunk, start, length = _share(offsets, firsts, HEADS, DIM, BLOCK)
    token, key = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    state, cells = tl.zeros([BLOCK, DIM], tl.float32), token[None, :] * (HEADS * DIM) + value
    for chunk in range(tl.cdiv(length, CHUNK)):
        first, exists = (start + chunk * CHUNK) * HEADS + head, token < length - chunk * CHUNK
        place = (first_chunk + chunk) * HEADS + head
        tl.store(states + place * DIM * DIM + (value * DIM + key), state)
        correction = tl.load(corrections + first * DIM + cells, exists[None, :], other=0.0)
        state *= tl.load(totals + place * DIM + key)
        state = tl.dot(correction, _rows(k_until, first, exists, HEADS, DIM), state)


@triton.jit()
def _kda_gradients_kernel(
    q_since: tl.tensor,
    k_since: tl.tensor,
    k_until: tl.tensor,
    totals: tl.tensor,
    reads: tl.tensor,
    inverse: tl.tensor,
    betas: tl.tensor,
    grad_outputs: tl.tensor,
    grad_values: tl.tensor,
    grad_states: tl.tensor,
    offsets: tl.tensor,
    firsts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """From the last chunk to the first. Each tile is the gradient of what it is named after."""
    head, value, first_chunk, start, length = _share(offsets, firsts, HEADS, DIM, BLOCK)
    token, key = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    narrow: tl.constexpr = grad_values.dtype.element_ty
    state, cells = tl.zeros([BLOCK, DIM], tl.float32), token[None, :] * (HEADS * DIM) + value
    count = tl.cdiv(length, CHUNK)
    for done in range(count):
        chunk = count - 1 - done
        first, exists = (start + chunk * CHUNK) * HEADS + head, token < length - chunk * CHUNK
        place, seen = (first_chunk + chunk) * HEADS + head, state.to(narrow)
        tl.store(grad_states + place * DIM * DIM + (value * DIM + key), seen)
        beta = tl.load(betas + first + token * HEADS, exists, other=0.0)[None, :]
        output = tl.load(grad_outputs + first * DIM + cells, exists[None, :], other=0.0)
        correction = tl.dot(seen, _rows(k_until, first, exists, HEADS, DIM).T)
        correction = tl.dot(output, _rows(reads, first, exists, HEADS, CHUNK), correction)
        v = (tl.dot(correction.to(narrow), _rows(inverse, first, exists, HEADS, CHUNK)) * beta).to(narrow)
        state *= tl.load(totals + place * DIM + key)
        state = tl.dot(output, _rows(q_since, first, exists, HEADS, DIM), state)
        state = tl.dot(-v, _rows(k_since, first, exists, HEADS, DIM), state)
        tl.store(grad_values + first * DIM + cells, v, exists[None, :])
