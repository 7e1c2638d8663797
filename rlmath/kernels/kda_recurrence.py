"""One token of one head's KDA recurrence, as a Triton device function.

Reading and writing the fp32 state is nearly all that a step costs, so the write is deferred. The state in
memory is that of the last flush, and a journal holds each later step's (key, correction, decay). A step needs
the state only through its products with k and q, which follow from the two without forming it. When the
journal is full, it is folded into the state as the state streams past. Decays are only ever multiplied, so
the result is the plain recurrence's for any gate.

A small batch is bound by latency instead, and writes its state at once. A sequence may pass between the two.
"""

from __future__ import annotations

from typing import NamedTuple

from rlmath.kernels.backend import tl, triton

JOURNAL_LENGTH = 8


class Tiling(NamedTuple):
    keys: int
    """Rows of the state that a program holds at once. With 0 it holds them all, and defers nothing."""
    warps: int
    registers: int
    """A cap, since the compiler would otherwise spend them all on the rare flush."""


def choose_tiling(heads: int) -> Tiling:
    """`heads` counts the whole batch."""
    if heads <= 128:
        return Tiling(keys=0, warps=8, registers=255)
    if heads <= 1024:
        return Tiling(keys=16, warps=1, registers=255)
    return Tiling(keys=8, warps=1, registers=128)


@triton.jit()
def advance(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    state: tl.tensor,
    journal: tl.tensor,
    count: tl.tensor,
    scratch: tl.tensor,
    DIM: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """Takes fp32 vectors, zero past DIM. The state is [key, value], and the scratch [3 + entries, dim].

    Threads need some vectors by row of the state, and the scratch is the cheapest way to turn them.
    """
    logged = tl.load(count)
    if BLOCK_KEYS == 0:
        output = _write_now(q, k, v, decay, strength, state, journal, logged, scratch, DIM)
        tl.store(count, 0)
    else:
        output = _defer(q, k, v, decay, strength, state, journal, logged, scratch, DIM, ENTRIES, BLOCK_KEYS)
        tl.store(count, logged % ENTRIES + 1)
    return output * DIM**-0.5


@triton.jit()
def _normalize(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit()
def _write_now(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    state: tl.tensor,
    journal: tl.tensor,
    logged: tl.tensor,
    scratch: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    channel = tl.arange(0, q.shape[0])
    # As [keys, values, keys, values], so that warps share out the values, and no sum crosses warps.
    keys = tl.arange(0, 8)[:, None, None, None] + tl.arange(0, q.shape[0] // 8)[None, None, :, None] * 8
    values = tl.arange(0, q.shape[0] // 16)[None, :, None, None] * 16 + tl.arange(0, 16)[None, None, None, :]
    cells, is_key, is_value = state + keys * DIM + values, keys < DIM, values < DIM
    s = tl.load(cells, is_key & is_value, other=0.0)
    tl.store(scratch + channel, _normalize(k), channel < DIM)
    tl.store(scratch + DIM + channel, _normalize(q), channel < DIM)
    tl.store(scratch + 2 * DIM + channel, decay, channel < DIM)
    for index in range(logged):
        past = journal + index * 3 * DIM
        s *= tl.load(past + 2 * DIM + keys, is_key, other=0.0)
        s += tl.load(past + keys, is_key, other=0.0) * tl.load(past + DIM + values, is_value, other=0.0)
    tl.debug_barrier()
    key, query = tl.load(scratch + keys, is_key, other=0.0), tl.load(scratch + DIM + keys, is_key, other=0.0)
    s *= tl.load(scratch + 2 * DIM + keys, is_key, other=0.0)
    recalled = tl.sum(tl.sum(s * key, 2, keep_dims=True), 0, keep_dims=True)
    s += key * (strength * (tl.reshape(v, values.shape) - recalled))
    tl.store(cells, s, is_key & is_value)
    return tl.reshape(tl.sum(tl.sum(s * query, 2), 0), q.shape)


@triton.jit()
def _defer(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    state: tl.tensor,
    journal: tl.tensor,
    logged: tl.tensor,
    scratch: tl.tensor,
    DIM: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    channel = tl.arange(0, q.shape[0])
    inside, flushes = channel < DIM, logged == ENTRIES
    q, k = _normalize(q), _normalize(k)

    # Back through the journal, `fade` is how much of each key channel survives from then until now.
    fade, recalled, answer = decay, tl.zeros_like(v), tl.zeros_like(v)
    for back in tl.range(logged, num_stages=4):
        index = logged - 1 - back
        past = journal + index * 3 * DIM + channel
        past_key = fade * tl.load(past, inside, other=0.0)
        past_correction = tl.load(past + DIM, inside, other=0.0)
        fade *= tl.load(past + 2 * DIM, inside, other=0.0)
        recalled += tl.sum(past_key * k) * past_correction
        answer += tl.sum(past_key * q) * past_correction
        tl.store(scratch + (3 + index) * DIM + channel, past_key, channel < flushes.to(tl.int32) * DIM)

    tl.store(scratch + channel, fade * k, inside)
    tl.store(scratch + DIM + channel, fade * q, inside)
    if flushes:
        tl.store(scratch + 2 * DIM + channel, fade, inside)
        by_key, by_query = _stream(state, journal, scratch, channel, DIM, ENTRIES, BLOCK_KEYS)
        # This step's decay is in the state now.
        decay = tl.zeros_like(decay) + 1
    else:
        by_key, by_query = _stream(state, journal, scratch, channel, DIM, 0, BLOCK_KEYS)
    correction = strength * (v - recalled - by_key)

    # After a flush this overwrites an entry that other threads have just read.
    tl.debug_barrier()
    entry = journal + logged % ENTRIES * 3 * DIM + channel
    tl.store(entry, k, inside)
    tl.store(entry + DIM, correction, inside)
    tl.store(entry + 2 * DIM, decay, inside)
    return answer + by_query + tl.sum(k * q) * correction


@triton.jit()
def _stream(
    state: tl.tensor,
    journal: tl.tensor,
    scratch: tl.tensor,
    channel: tl.tensor,
    DIM: tl.constexpr,
    FOLDED: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The state's products with the first two rows of the scratch. It then takes in FOLDED faded entries."""
    tl.debug_barrier()
    values = channel[None, :]
    first, second = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.float32)
    for start in tl.range(0, DIM, BLOCK_KEYS, num_stages=1):
        keys = start + tl.arange(0, BLOCK_KEYS)[:, None]
        is_key = keys < DIM if DIM % BLOCK_KEYS else tl.full(keys.shape, True, tl.int1)
        cells, is_cell = state + keys * DIM + values, is_key & (values < DIM)
        # The state is touched once, and should not push the journal and the scratch out of the caches.
        s = tl.load(cells, is_cell, other=0.0, cache_modifier=".cg")
        first += tl.sum(s * tl.load(scratch + keys, is_key, other=0.0), 0)
        second += tl.sum(s * tl.load(scratch + DIM + keys, is_key, other=0.0), 0)
        if FOLDED:
            # Summed apart from the state, so that this work is done while the state is on its way.
            change = tl.zeros_like(s)
            for index in tl.static_range(FOLDED):
                correction = tl.load(journal + (3 * index + 1) * DIM + values, values < DIM, other=0.0)
                change += tl.load(scratch + (3 + index) * DIM + keys, is_key, other=0.0) * correction
            s = s * tl.load(scratch + 2 * DIM + keys, is_key, other=0.0) + change
            tl.store(cells, s, is_cell, eviction_policy="evict_first")
    return first, second
