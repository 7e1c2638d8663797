"""One token of one head's KDA recurrence, as a Triton device function.

Reading and writing the fp32 state is nearly all that a step costs, so the write is deferred. The state in
memory is that of the last flush, and a journal holds each later step's (key, correction, decay). A step needs
the state only through its products with k and q, which follow from the two without forming it. When the
journal is full, it is folded into the state as the state streams past. Decays are only ever multiplied, so
the result is the plain recurrence's for any gate.
"""

from __future__ import annotations

from typing import NamedTuple

from rlmath.kernels.backend import tl, triton

JOURNAL_LENGTH = 8


class Tiling(NamedTuple):
    keys: int
    """Rows of the state that a program holds at once."""
    warps: int
    stages: int
    registers: int
    """A cap, since the compiler would otherwise spend them all on the rare flush."""


def choose_tiling(heads: int) -> Tiling:
    """`heads` counts the whole batch. Many fill the GPU with a warp each; few must each spread out."""
    if heads <= 256:
        return Tiling(keys=128, warps=8, stages=1, registers=255)
    if heads <= 1024:
        return Tiling(keys=16, warps=1, stages=3, registers=255)
    return Tiling(keys=8, warps=1, stages=3, registers=128)


@triton.jit()
def advance(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    state: tl.tensor,
    journal: tl.tensor,
    scratch: tl.tensor,
    age: tl.tensor,
    DIM: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Takes fp32 vectors, zero past DIM, and pointers to [key, value], [entries, 3, dim] and [2, dim]."""
    channel = tl.arange(0, q.shape[0])
    inside = channel < DIM
    q *= tl.rsqrt(tl.sum(q * q) + 1e-6) * DIM**-0.5
    k *= tl.rsqrt(tl.sum(k * k) + 1e-6)

    # Back through the journal, `fade` is how much of each key channel survives from then until now.
    logged, fade = age % ENTRIES, decay
    recalled, answer = tl.zeros_like(v), tl.zeros_like(v)
    for back in tl.range(logged, num_stages=4):
        past = journal + (logged - 1 - back) * 3 * DIM + channel
        past_key = fade * tl.load(past, inside, other=0.0)
        past_correction = tl.load(past + DIM, inside, other=0.0)
        recalled += tl.sum(past_key * k) * past_correction
        answer += tl.sum(past_key * q) * past_correction
        fade *= tl.load(past + 2 * DIM, inside, other=0.0)

    # Each thread needs these by row of the state, and memory is the cheapest way to turn them.
    tl.store(scratch + channel, fade * k, inside)
    tl.store(scratch + DIM + channel, fade * q, inside)
    tl.debug_barrier()
    if (logged == 0) & (age > 0):
        by_key, by_query = _stream(state, journal, scratch, channel, DIM, ENTRIES, BLOCK_KEYS, 1)
    else:
        by_key, by_query = _stream(state, journal, scratch, channel, DIM, 0, BLOCK_KEYS, STAGES)
    correction = strength * (v - recalled - by_key)

    # After a flush this overwrites an entry that other threads have just read.
    tl.debug_barrier()
    entry = journal + logged * 3 * DIM + channel
    tl.store(entry, k, inside)
    tl.store(entry + DIM, correction, inside)
    tl.store(entry + 2 * DIM, decay, inside)
    return answer + by_query + tl.sum(k * q) * correction


@triton.jit()
def _stream(
    state: tl.tensor,
    journal: tl.tensor,
    probes: tl.tensor,
    channel: tl.tensor,
    DIM: tl.constexpr,
    FOLDED: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The state's products with two probes, after the journal's first FOLDED entries are folded into it."""
    values = channel[None, :]
    first, second = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.float32)
    for start in tl.range(0, DIM, BLOCK_KEYS, num_stages=STAGES):
        keys = start + tl.arange(0, BLOCK_KEYS)[:, None]
        is_key = keys < DIM if DIM % BLOCK_KEYS else tl.full(keys.shape, True, tl.int1)
        cells, is_cell = state + keys * DIM + values, is_key & (values < DIM)
        s = tl.load(cells, is_cell, other=0.0, eviction_policy="evict_first")
        for index in tl.static_range(FOLDED):
            entry = journal + index * 3 * DIM
            correction = tl.load(entry + DIM + values, values < DIM, other=0.0)
            s *= tl.load(entry + 2 * DIM + keys, is_key, other=0.0)
            s += tl.load(entry + keys, is_key, other=0.0) * correction
        first += tl.sum(s * tl.load(probes + keys, is_key, other=0.0), 0)
        second += tl.sum(s * tl.load(probes + DIM + keys, is_key, other=0.0), 0)
        if FOLDED:
            tl.store(cells, s, is_cell)
    return first, second
