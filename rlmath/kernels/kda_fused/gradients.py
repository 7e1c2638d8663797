"""The gradients of q, k, the log-decay and beta: through a chunk's states, and then through its pairs."""

from __future__ import annotations

import torch
from torch import Tensor

from rlmath.kernels.backend import tl, triton
from rlmath.kernels.kda_fused import spans
from rlmath.kernels.kda_fused.spans import LEVELS, base_two, decay, rows_of, span
from rlmath.kernels.packing import CHUNK, Chunks

THROUGH_STATES = {"BLOCK": 64, "num_warps": 4, "num_stages": 1}
# Wider tiles spill. With one stage, tiles of two widths take turns at one address in shared memory, and the
# assembler of CUDA 12.8 then gets the kernel wrong.
THROUGH_PAIRS = {"BLOCK": 32, "num_warps": 4, "num_stages": 3}


def through_states(
    inputs: tuple[Tensor, ...],
    made: tuple[Tensor, ...],
    grads: tuple[Tensor, ...],
    chunks: Chunks,
    scale: float,
) -> list[Tensor]:
    """Gives the inputs' gradients so far, and then those of `reads` and `keys`.

    `inputs` are q, k, the log-decay and beta. `made` are the corrections and the states, and `grads` are the
    gradients of the output, of v and of the states.
    """
    q = inputs[0]
    tokens, heads, dim = q.shape
    found = [
        *map(torch.empty_like, inputs),
        q.new_empty(tokens, heads, CHUNK),
        q.new_empty(tokens, heads, CHUNK),
    ]
    tables = spans.summing_table(q), spans.span_table(q.device, q.dtype)
    _kda_through_states_kernel[(chunks.total * heads,)](
        *(*inputs, *made, *grads, *found, *tables, chunks.bounds, scale),
        *(heads, dim, CHUNK, LEVELS),
        **THROUGH_STATES,
    )
    return found


def add_through_pairs(
    inputs: tuple[Tensor, ...], grad_pairs: list[Tensor], grads: tuple[Tensor, ...], chunks: Chunks
) -> None:
    """`inputs` and `grads` are q, k and the log-decay, and theirs."""
    q = inputs[0]
    _, heads, dim = q.shape
    tables = (
        spans.summing_table(q),
        spans.span_table(q.device, q.dtype),
        spans.meeting_table(q.device, q.dtype),
    )
    _kda_through_pairs_kernel[(chunks.total * heads * dim // THROUGH_PAIRS["BLOCK"],)](
        *(*inputs, *grad_pairs, *grads, *tables, chunks.bounds), *(heads, dim, CHUNK, LEVELS), **THROUGH_PAIRS
    )


@triton.jit()
def _kda_through_states_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    corrections: tl.tensor,
    states: tl.tensor,
    grad_outputs: tl.tensor,
    grad_values: tl.tensor,
    grad_states: tl.tensor,
    grad_queries: tl.tensor,
    grad_keys: tl.tensor,
    grad_log_decays: tl.tensor,
    grad_betas: tl.tensor,
    grad_by_query: tl.tensor,
    grad_by_key: tl.tensor,
    table: tl.tensor,
    grad_table: tl.tensor,
    bounds: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program serves one head of one chunk."""
    place = tl.program_id(0)
    narrow: tl.constexpr = queries.dtype.element_ty
    first, rows, exists = rows_of(bounds, place // HEADS, place % HEADS, HEADS, CHUNK)
    token, value, inside = tl.arange(0, CHUNK), tl.arange(0, DIM), exists[:, None]
    whole = first * DIM + (rows[:, None] * DIM + value[None, :])
    beta = tl.load(betas + first + rows, exists, other=1.0)
    correction = tl.load(corrections + whole, inside, other=0.0)
    grad_output = tl.load(grad_outputs + whole, inside, other=0.0)
    grad_v = tl.load(grad_values + whole, inside, other=0.0)

    # Each pair's gradient stands on both sides of the diagonal, so that one product serves both its tokens.
    pairs = first * CHUNK + (rows[:, None] * CHUNK + token[None, :])
    is_seen, is_self = token[:, None] >= token[None, :], token[:, None] == token[None, :]
    below, above = tl.dot(grad_output, correction.T), tl.dot(correction, grad_output.T)
    grad_self = tl.sum(tl.where(is_self, below, 0), 1, keep_dims=True) * scale
    tl.store(grad_by_query + pairs, tl.where(is_seen, below, above) * scale, inside)
    below, above = tl.dot(grad_v, correction.T), tl.dot(correction, grad_v.T)
    tl.store(grad_betas + first + rows, tl.sum(tl.where(is_self, below, 0), 1) / beta / beta, exists)
    tl.store(grad_by_key + pairs, -tl.where(is_seen, below, above), inside)

    for offset in tl.range(0, DIM, BLOCK, disable_licm=True):
        channel = offset + tl.arange(0, BLOCK)[None, :]
        cells = first * DIM + (rows[:, None] * DIM + channel)
        q, k = tl.load(queries + cells, inside, other=0.0), tl.load(keys + cells, inside, other=0.0)
        log_decay = tl.load(log_decays + cells, inside, other=0.0)
        in_state = place.to(tl.int64) * DIM * DIM + (value[:, None] * DIM + channel)
        state, grad_state = tl.load(states + in_state), tl.load(grad_states + in_state)
        grad_total = tl.sum(state.to(tl.float32) * grad_state, 0, keep_dims=True)
        grad_total *= tl.exp(tl.sum(log_decay, 0, keep_dims=True))

        logs = base_two(log_decay, table)
        since = decay(table, LEVELS + 1, logs)
        grad_q = tl.dot(grad_output, state) * since * scale
        tl.store(grad_queries + cells, grad_q + grad_self * k, inside)
        grad_k = -tl.dot(grad_v, state) * since
        grad_logs = tl.dot(span(grad_table, LEVELS + 1, CHUNK).T, (q * grad_q + k * grad_k).to(narrow))
        onward = tl.dot(correction, grad_state) * decay(table, LEVELS, logs)
        tl.store(grad_keys + cells, grad_k + onward + grad_self * q, inside)
        grad_logs = tl.dot(span(grad_table, LEVELS, CHUNK).T, (k * onward).to(narrow), grad_logs)
        tl.store(grad_log_decays + cells, grad_logs + grad_total, inside)


@triton.jit()
def _kda_through_pairs_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    log_decays: tl.tensor,
    grad_by_query: tl.tensor,
    grad_by_key: tl.tensor,
    grad_queries: tl.tensor,
    grad_keys: tl.tensor,
    grad_log_decays: tl.tensor,
    table: tl.tensor,
    grad_table: tl.tensor,
    meetings: tl.tensor,
    bounds: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program serves some channels of one head of one chunk."""
    place = tl.program_id(0) // (DIM // BLOCK)
    narrow: tl.constexpr = queries.dtype.element_ty
    first, rows, exists = rows_of(bounds, place // HEADS, place % HEADS, HEADS, CHUNK)
    token, inside = tl.arange(0, CHUNK), exists[:, None]
    channel = tl.program_id(0) % (DIM // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    cells = first * DIM + (rows[:, None] * DIM + channel[None, :])
    pairs = first * CHUNK + (rows[:, None] * CHUNK + token[None, :])
    q, k = tl.load(queries + cells, inside, other=0.0), tl.load(keys + cells, inside, other=0.0)
    by_query = tl.load(grad_by_query + pairs, inside, other=0.0)
    by_key = tl.load(grad_by_key + pairs, inside, other=0.0)
    logs = base_two(tl.load(log_decays + cells, inside, other=0.0), table)

    zeros = tl.zeros([CHUNK, BLOCK], tl.float32)
    grad_q, grad_k, grad_logs = zeros, zeros, zeros
    for level in range(LEVELS):
        fading, meet = decay(table, level, logs), span(meetings, level, CHUNK)
        # In `reads`, a block's later half takes part with its queries, and its earlier half with its keys.
        later, key = (token[:, None] >> level) & 1, k * fading
        either = tl.where(later == 1, q * fading, key)
        grad_either, grad_key = (
            tl.dot(by_query * meet, either.to(narrow)),
            tl.dot(by_key * meet, key.to(narrow)),
        )
        grad_q += grad_either * later * fading
        grad_k += (grad_either * (1 - later) + grad_key) * fading
        grad_span = (either * grad_either + key * grad_key).to(narrow)
        grad_logs = tl.dot(span(grad_table, level, CHUNK).T, grad_span, grad_logs)

    # No other program adds to these cells. An atomic spares this one the wait for a load.
    tl.atomic_add(grad_queries + cells, grad_q.to(narrow), inside, sem="relaxed")
    tl.atomic_add(grad_keys + cells, grad_k.to(narrow), inside, sem="relaxed")
    tl.atomic_add(grad_log_decays + cells, grad_logs, inside, sem="relaxed")
