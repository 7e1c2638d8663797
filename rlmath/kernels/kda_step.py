"""One decoding step of the KDA recurrence, on a pool of fp32 states.

Reading and writing the state is nearly all that a step costs, so the Triton kernel defers the write. It
appends each step's (decay, key, correction) to a short journal, replays the journal in registers on later
steps, and stores the state only when the journal is full. The arithmetic is the plain recurrence's.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton
from rlmath.kernels.kda_chunk import l2_normalize

JOURNAL_LENGTH = 3
BLOCK_ROWS = 16
WARPS = 1


def kda_step(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, journal: Tensor, slots: Tensor, ages: Tensor
) -> Tensor:
    """Advances each row's slot by one token and returns [rows, heads, dim].

    qkv: [rows, 3, heads, dim]; log_decay: [rows, heads, dim]; beta: [rows, heads];
    state: [slots, heads, value, key]; journal: [slots, heads, entries, 3, dim];
    ages: the steps that each row has taken since its state was put in its slot.
    """
    if use_triton(qkv.device):
        return kda_step_triton(qkv, log_decay, beta, state, journal, slots, ages)
    return kda_step_torch(qkv, log_decay, beta, state, slots)


def kda_step_torch(qkv: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    q, k, v = qkv.float().unbind(1)
    q, k = l2_normalize(q)[..., None, :], l2_normalize(k)[..., None, :]
    decayed = state[slots] * log_decay.exp()[..., None, :]
    correction = beta[..., None] * (v - (decayed * k).sum(-1))
    state[slots] = updated = torch.addcmul(decayed, correction[..., None], k)
    return ((updated * q).sum(-1) * q.shape[-1] ** -0.5).to(qkv.dtype)


def kda_step_triton(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, journal: Tensor, slots: Tensor, ages: Tensor
) -> Tensor:
    rows, _, heads, dim = qkv.shape
    output = qkv.new_empty(rows, heads, dim)
    _step_kernel[(rows * heads * triton.cdiv(dim, BLOCK_ROWS),)](
        qkv.contiguous(),
        log_decay.contiguous(),
        beta.contiguous(),
        state,
        journal,
        slots,
        ages,
        output,
        HEADS=heads,
        DIM=dim,
        SCALE=dim**-0.5,
        ENTRIES=journal.shape[2],
        BLOCK_K=tile(dim),
        BLOCK_V=BLOCK_ROWS,
        num_warps=WARPS,
    )
    return output


@triton.jit(do_not_specialize_on_alignment=["slots", "ages"])
def _step_kernel(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    state: tl.tensor,
    journal: tl.tensor,
    slots: tl.tensor,
    ages: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    ENTRIES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program owns BLOCK_V values of one head, which depend on no other values."""
    blocks = tl.cdiv(DIM, BLOCK_V)
    block, row_head = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    row, head = row_head // HEADS, row_head % HEADS
    keys = tl.arange(0, BLOCK_K)[None, :]
    values = block * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    is_key, is_value = keys < DIM, values < DIM

    slot_head = tl.load(slots + row).to(tl.int64) * HEADS + head
    pending = tl.load(ages + row).to(tl.int32) % (ENTRIES + 1)
    cells = state + slot_head * DIM * DIM + values * DIM + keys
    entries = journal + slot_head * ENTRIES * 3 * DIM
    s = tl.load(cells, is_value & is_key, other=0.0, eviction_policy="evict_first")

    inputs = qkv + (row * 3 * HEADS + head) * DIM
    q = tl.load(inputs + keys, is_key, other=0.0).to(tl.float32)
    k = tl.load(inputs + HEADS * DIM + keys, is_key, other=0.0).to(tl.float32)
    v = tl.load(inputs + 2 * HEADS * DIM + values, is_value, other=0.0).to(tl.float32)
    decay = tl.exp(tl.load(log_decay + row_head * DIM + keys, is_key, other=0.0))
    strength = tl.load(beta + row_head).to(tl.float32)
    q *= tl.rsqrt(tl.sum(q * q, 1, keep_dims=True) + 1e-6) * SCALE
    k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + 1e-6)

    for age in tl.static_range(ENTRIES):
        past = entries + age * 3 * DIM
        # An entry that is not there reads as a step that changes nothing.
        width = (age < pending).to(tl.int32) * DIM
        past_decay = tl.load(past + keys, keys < width, other=1.0)
        past_key = tl.load(past + DIM + keys, keys < width, other=0.0)
        past_correction = tl.load(past + 2 * DIM + values, values < width, other=0.0)
        s = s * past_decay + past_correction * past_key

    s *= decay
    correction = strength * (v - tl.sum(s * k, 1, keep_dims=True))
    s += correction * k
    tl.store(output + row_head * DIM + values, tl.sum(s * q, 1, keep_dims=True), is_value)

    if pending == ENTRIES:
        tl.store(cells, s, is_value & is_key)
    else:
        entry = entries + pending * 3 * DIM
        tl.store(entry + 2 * DIM + values, correction, is_value)
        if block == 0:
            tl.store(entry + keys, decay, is_key)
            tl.store(entry + DIM + keys, k, is_key)
