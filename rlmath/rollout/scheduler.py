"""Decides which sequence has which slot and pages. It runs on the host and touches no tensor.

A sample reserves the pages of its longest possible completion when it starts, so it never runs out.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlmath.rollout.capacity import PREFILL_TOKENS, Capacity, prompt_pages, sample_pages
from rlmath.rollout.interface import Request, Rollout

# The slot and the page of the rows that pad a batch to the size of a CUDA graph.
SCRATCH = 0


@dataclass
class Group:
    """A request, from its prefill until its last sample ends."""

    request: Request
    slot: int = SCRATCH
    pages: list[int] = field(default_factory=list)
    experts: np.ndarray | None = None
    started: int = 0
    rollouts: dict[int, Rollout] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    group: Group
    index: int
    slot: int
    own_pages: list[int]

    @property
    def pages(self) -> list[int]:
        return self.group.pages[:-1] + self.own_pages


class Scheduler:
    def __init__(self, requests: Sequence[Request], capacity: Capacity, max_new_tokens: int) -> None:
        self.groups = [Group(request) for request in requests]
        self.running: dict[int, Sample] = {}
        self._unread = deque(self.groups)
        self._prefilled: deque[Group] = deque()
        self._sample_pages = sample_pages(max_new_tokens)
        self._running_slots = list(range(1, 1 + capacity.running))
        self._waiting_slots = list(range(1 + capacity.running, 1 + capacity.running + capacity.waiting))
        self._pages = list(range(1, 1 + capacity.pages))

    @property
    def done(self) -> bool:
        return not (self._unread or self._prefilled or self.running)

    def groups_to_prefill(self) -> list[Group]:
        """Reads ahead, several prompts in one pass, once a slot is free and no prompt is ready for it."""
        if self._prefilled or not self._running_slots:
            return []
        tokens = 0
        while self._unread and self._waiting_slots:
            request = self._unread[0].request
            tokens += len(request.prompt)
            # Leaving room for one sample means that prompts alone can never fill the cache.
            fits = prompt_pages(request) + self._sample_pages <= len(self._pages)
            if not fits or (self._prefilled and tokens > PREFILL_TOKENS):
                break
            group = self._unread.popleft()
            group.slot, group.pages = self._waiting_slots.pop(), self._take_pages(prompt_pages(request))
            self._prefilled.append(group)
        return list(self._prefilled)

    def samples_to_start(self) -> list[Sample]:
        """As many samples of the next prefilled group as there is room for. Fork them before asking again."""
        started = []
        while self._prefilled and self._running_slots and len(self._pages) >= self._sample_pages:
            group = self._prefilled[0]
            sample = Sample(
                group, group.started, self._running_slots.pop(), self._take_pages(self._sample_pages)
            )
            self.running[sample.slot] = sample
            started.append(sample)
            group.started += 1
            if group.started == group.request.samples:
                self._waiting_slots.append(self._prefilled.popleft().slot)
                break
        return started

    def finish(self, sample: Sample, rollout: Rollout) -> None:
        del self.running[sample.slot]
        self._running_slots.append(sample.slot)
        self._pages += sample.own_pages
        group = sample.group
        group.rollouts[sample.index] = rollout
        if len(group.rollouts) == group.request.samples:
            self._pages += group.pages

    def _take_pages(self, count: int) -> list[int]:
        return [self._pages.pop() for _ in range(count)]
