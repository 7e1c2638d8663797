"""How many slots and pages the engine takes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil
import torch

from rlmath.errors import UserError
from rlmath.model.cache import PAGE_SIZE, bytes_per_sequence, bytes_per_token, largest_stack
from rlmath.model.decoder import Decoder
from rlmath.model.experts import format_of, routed_experts, stack_sizes
from rlmath.model.memory import GIB
from rlmath.rollout.interface import Request, Reserve

PREFILL_TOKENS = 8192
SLOTS_PER_WAITING_PROMPT = 8
# Rollouts in flight hold on average a third of the pages that they may come to. So memory does more good as
# slots than as pages in reserve, but with under two fifths, parking so many samples shrinks the batch.
HOST_PAGES_PER_PAGE = 1.25
# For graphs, and the kernels that CUDA loads as it goes. Of little memory, a tenth.
MARGIN_BYTES = 2 * GIB


@dataclass(frozen=True)
class Capacity:
    running: int
    """Slots for sequences that are decoding."""
    waiting: int
    """Slots for prefilled prompts that still have samples to start."""
    pages: int
    host_pages: int = 0
    """How many more may wait in host memory."""
    cache_bytes: int = field(default=0, compare=False)
    passing_bytes: int = field(default=0, compare=False)
    """A bound on what a prefill and a step need beside the cache."""
    lent_bytes: int = field(default=0, compare=False)
    """How much of the cache may wait in host memory during an update."""


def host_memory(device: torch.device) -> int:
    """What this process may take for parked pages. On a CPU, moving them would free nothing."""
    if device.type != "cuda":
        return 0
    return psutil.virtual_memory().available // 4 // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def movable_bytes(network: Decoder, host: int, free: int) -> int:
    """Only whole stacks move to the host, so up to one stack's worth of its memory goes unused."""
    return max(0, host - largest_stack(network.memories, free))


def left_beside(reserve: Reserve | None, free: int, yielded: int) -> int:
    """The free bytes that a cache may take. What an update needs back must be among the `yielded`."""
    return max(0, free - reserve.lasting - max(0, reserve.passing - yielded)) if reserve else free


def prompt_pages(tokens: int) -> int:
    """The last of these is never full: the prompt's last token, which decoding feeds, belongs on it."""
    return (tokens - 1) // PAGE_SIZE + 1


def sample_pages(max_new_tokens: int) -> int:
    """A sample's own pages: a copy of the prompt's last, and room for its longest completion."""
    return 1 + -(-(max_new_tokens - 1) // PAGE_SIZE)


def plan_capacity(
    network: Decoder,
    requests: Sequence[Request],
    max_new_tokens: int,
    max_batch: int,
    free_bytes: int,
    host_bytes: int = 0,
    continues: bool = False,
    draws_plainly: bool = False,
) -> Capacity:
    """As much as the requests can use, or as much as fits. With `continues`, whole rollouts are prefilled."""
    slot_bytes = bytes_per_sequence(network.memories)
    page_bytes = PAGE_SIZE * bytes_per_token(network.memories)
    own_pages = sample_pages(max_new_tokens)
    by_size = sorted((prompt_pages(len(request.prompt)) for request in requests), reverse=True)

    # Generous bounds on what passes through one layer: fp32 copies of the widest activations, and of logits.
    blocks = [block for layer in network.model.layers for block in (layer.mixer, layer.mlp)]
    widest = max(block.activations.widest for block in blocks)
    begun = continues * max_new_tokens
    queued = sum(by_size) * PAGE_SIZE + begun * sum(request.samples for request in requests)
    prefilled = min(queued, max(PREFILL_TOKENS, by_size[0] * PAGE_SIZE + begun))
    # Sorting the logits, as top-p does, takes several copies.
    row_bytes = 4 * ((3 if draws_plainly else 8) * network.config.vocab_size + 4 * widest)
    # Prefill widens packed experts, a stack at a time, when the mixer's activations are gone.
    packed = [each for each in routed_experts(network).values() if format_of(each).is_packed]
    widened = network.dtype.itemsize * max((max(stack_sizes(each)) for each in packed), default=0)
    prefill_bytes = 2 * 4 * widest * prefilled + max(2 * 4 * widest * prefilled, widened)

    most = min(max_batch, sum(request.samples for request in requests))
    for running in range(most, 0, -1):
        # Where memory is short, a few more prefills cost less than the slots that they would spare.
        waiting = min(len(requests), -(-running // (SLOTS_PER_WAITING_PROMPT * (1 + (running < most)))))
        passing, slots = prefill_bytes + running * row_bytes, (1 + running + waiting) * slot_bytes
        spare = free_bytes - min(MARGIN_BYTES, free_bytes // 10) - passing - slots - page_bytes
        # Typical prompts must fit beside every running sample. When long ones coincide, samples wait.
        typical = (running * sum(by_size)) // sum(request.samples for request in requests)
        most_useful = running * own_pages + sum(by_size[: running + waiting])
        pages = min(most_useful, spare // page_bytes) if page_bytes else most_useful
        host_pages = min(int(HOST_PAGES_PER_PAGE * pages), host_bytes // max(1, page_bytes))
        needed = min(most_useful, running * own_pages + typical + by_size[0])
        if spare >= 0 and pages >= own_pages + by_size[0] and pages + host_pages >= needed:
            cache = slots + (1 + pages) * page_bytes
            return Capacity(running, waiting, pages, host_pages, cache, passing, continues * host_bytes)
    raise UserError(
        f"The {free_bytes / GIB:.1f} GiB left beside the weights cannot hold one rollout of "
        f"{max_new_tokens:,} new tokens. Lower max_new_tokens, or use a device with more memory."
    )
