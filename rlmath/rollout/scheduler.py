"""Decides which sequence has which slot and pages. It runs on the host and touches no tensor.

A sample takes pages as it grows. When none is left, the youngest samples are parked: each keeps its slot, and
its pages wait in host memory. No sample starts unless all could reach their longest in the two together.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlmath.model.cache import PAGE_SIZE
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


class Scheduler:
    def __init__(self, requests: Sequence[Request], capacity: Capacity, max_new_tokens: int) -> None:
        self.groups = [Group(request) for request in requests]
        self.running: dict[int, Sample] = {}
        """By slot, oldest first."""
        self.parked: dict[int, Sample] = {}
        """By slot, youngest first."""
        self._unread, self._prefilled = deque(self.groups), deque[Group]()
        self._capacity, self._sample_pages = capacity, sample_pages(max_new_tokens)
        self._running_slots = list(range(1, 1 + capacity.running))
        self._waiting_slots = list(range(1 + capacity.running, 1 + capacity.running + capacity.waiting))
        self._free_pages, self._prompt_pages = list(range(1, 1 + capacity.pages)), 0
        longest = max(map(prompt_pages, requests)) + self._sample_pages
        self.table = np.full((1 + capacity.running, longest), SCRATCH, np.int32)
        """Each slot's pages in order: its prompt's full ones, which the group shares, and then its own."""
        self._held = np.zeros(1 + capacity.running, np.int64)

    @property
    def done(self) -> bool:
        return not (self._unread or self._prefilled or self.running or self.parked)

    def own_pages(self, sample: Sample) -> np.ndarray:
        """A view of the table."""
        return self.table[sample.slot, len(sample.group.pages) - 1 : self._held[sample.slot]]

    def groups_to_prefill(self) -> list[Group]:
        """Reads ahead, several prompts in one pass, once a slot is free and no prompt is ready for it."""
        if self._prefilled or not self._running_slots:
            return []
        tokens = 0
        while self._unread and self._waiting_slots:
            request = self._unread[0].request
            tokens, pages = tokens + len(request.prompt), prompt_pages(request)
            # Prompts are never parked, so they must leave room for one sample to finish.
            fits = self._prompt_pages + pages + self._sample_pages <= self._capacity.pages
            if not (fits and self._has_room(pages)) or (self._prefilled and tokens > PREFILL_TOKENS):
                break
            group = self._unread.popleft()
            group.slot, group.pages = self._waiting_slots.pop(), self._take_pages(pages)
            self._prompt_pages += pages
            self._prefilled.append(group)
        return list(self._prefilled)

    def samples_to_start(self) -> list[Sample]:
        """As many samples of the next prefilled group as there is room for. Fork them before asking again."""
        started = []
        while self._prefilled and self._running_slots and self._has_room():
            group, slot = self._prefilled[0], self._running_slots.pop()
            self._held[slot] = len(group.pages)
            self.table[slot, : len(group.pages)] = group.pages[:-1] + self._take_pages(1)
            self.running[slot] = Sample(group, group.started, slot)
            started.append(self.running[slot])
            group.started += 1
            if group.started == group.request.samples:
                self._waiting_slots.append(self._prefilled.popleft().slot)
                break
        return started

    def grow(self, slots: np.ndarray, positions: np.ndarray) -> list[Sample]:
        """Gives a page to each slot whose position is past its last. Returns the samples parked to do so."""
        victims = []
        for slot in slots[positions // PAGE_SIZE >= self._held[slots]].tolist():
            while slot in self.running and not self._free_pages:
                victims.append(self.running.popitem()[1])
                self.parked[victims[-1].slot] = victims[-1]
                self._free_pages += self.own_pages(victims[-1]).tolist()
            if slot in self.running:
                self.table[slot, self._held[slot]] = self._free_pages.pop()
                self._held[slot] += 1
        return victims

    def samples_to_resume(self) -> list[Sample]:
        resumed = []
        for sample in list(reversed(self.parked.values())):
            pages = self.own_pages(sample)
            # A spare page for each running sample, or it would soon be parked again.
            if len(pages) + len(self.running) > len(self._free_pages):
                break
            pages[:] = self._take_pages(len(pages))
            self.running[sample.slot] = self.parked.pop(sample.slot)
            resumed.append(sample)
        return resumed

    def sample_in(self, slot: int) -> Sample:
        return self.running.get(slot) or self.parked[slot]

    def finish(self, sample: Sample, rollout: Rollout) -> None:
        if not self.parked.pop(sample.slot, None):
            self._free_pages += self.own_pages(self.running.pop(sample.slot)).tolist()
        self._running_slots.append(sample.slot)
        group = sample.group
        group.rollouts[sample.index] = rollout
        if len(group.rollouts) == group.request.samples:
            self._free_pages += group.pages
            self._prompt_pages -= len(group.pages)

    def _has_room(self, new_prompt_pages: int = 0) -> bool:
        """For one more sample, after a prompt of this size."""
        at_most = self._prompt_pages + new_prompt_pages + (len(self.running) + 1) * self._sample_pages
        if self.parked or at_most > self._capacity.pages + self._capacity.host_pages:
            return False
        return at_most <= self._capacity.pages or len(self._free_pages) > new_prompt_pages + len(self.running)

    def _take_pages(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]
