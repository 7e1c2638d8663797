"""The engine for the families that we run ourselves. It works in the learner's process, on its weights."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch

from rlmath.model.decoder import Decoder
from rlmath.model.memory import free_memory
from rlmath.rollout.capacity import Capacity, host_memory, left_beside, movable_bytes, plan_capacity
from rlmath.rollout.interface import Group, Request, Reserve, SamplingParams, Watcher
from rlmath.rollout.runner import Decoding, Runner, StepOutput
from rlmath.rollout.scheduler import Scheduler
from rlmath.rollout.stopping import StopRule
from rlmath.rollout.transcripts import Launch, Transcripts
from rlmath.rollout.weights import SamplingWeights


class DecodingEngine:
    """A `RolloutEngine` in which each step gives every running sequence one token."""

    @torch.no_grad()
    def __init__(
        self,
        weights: SamplingWeights,
        params: SamplingParams,
        stop_rule: StopRule,
        max_batch: int,
        watch: Watcher,
        workload: Sequence[Request],
        reserve: Reserve | None,
    ) -> None:
        self.weights, self.watch, self.max_batch, self.version = weights, watch, max_batch, 0
        before = free_memory(weights.device)
        network, limit = cast(Decoder, weights.current()), params.max_new_tokens
        decoding = Decoding(network)
        host, free = host_memory(network.device), free_memory(network.device)
        movable = movable_bytes(network, host, free)
        # A pause also gives up the weights that were gathered.
        free = left_beside(reserve, free, movable + weights.are_gathered * (before - free))
        capacity = plan_capacity(
            network, workload, limit, max_batch, free, host, reserve is not None, params.is_plain
        )
        self.scheduler = Scheduler(capacity, max(len(request.prompt) for request in workload), limit)
        self.runner = self._make_runner(decoding, capacity, params)
        self.transcripts = Transcripts(1 + capacity.running, limit, network.route_shape, stop_rule)
        self.steps_ahead = steps_ahead(network.device)
        self._unread: deque[tuple[Launch, Callable[[], StepOutput]]] = deque()
        self._finished: list[Group] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._finished) or not self.scheduler.is_empty

    def submit(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if group.is_finished:
                self._finished.append(group)
            else:
                self.scheduler.add(group)

    @torch.no_grad()
    def step(self) -> list[Group]:
        self._fill_slots()
        slots = self._make_room()
        if len(slots):
            launch = self.transcripts.launch(slots, self.version)
            self._unread.append((launch, self.runner.step(launch.inputs)))
        if len(self._unread) > (self.steps_ahead if len(slots) else 0):
            self.watch(self._read_step())
        finished, self._finished = self._finished, []
        return finished

    def transcribe(self) -> None:
        while self._unread:
            self._read_step()
        for sample in self.scheduler.samples:
            if self.transcripts.lengths[sample.slot]:
                sample.prefix.group.rollouts[sample.index] = self.transcripts.rollout(sample)

    def pause(self, room: float) -> None:
        while self._unread:
            self._read_step()
        # A sample that starts later must not inherit its prompt's state from these weights.
        self.scheduler.forget_prefills()
        if self.weights.are_gathered:
            self.runner.drop_weights()
        self.weights.reclaim()
        self.runner.parking.park(room)

    @torch.no_grad()
    def resume(self) -> None:
        self.runner.parking.restore()
        self.runner.use_weights(cast(Decoder, self.weights.current()))

    def close(self) -> None:
        self._unread.clear()
        del self.runner
        self.weights.reclaim()

    def _make_runner(self, decoding: Decoding, capacity: Capacity, params: SamplingParams) -> Runner:
        return Runner(decoding, capacity, self.scheduler.table, params)

    def _fill_slots(self) -> None:
        self._resume_parked()
        self._start_samples()
        while prefixes := self.scheduler.prefixes_to_prefill():
            self.runner.prefill(prefixes)
            self.watch(0)
            self._start_samples()

    def _resume_parked(self) -> None:
        for sample in self.scheduler.samples_to_resume():
            self.runner.resume(sample.slot, self.scheduler.own_pages(sample))

    def _start_samples(self) -> None:
        """Of the prompts that are prefilled, as many as there is room for."""
        while samples := self.scheduler.samples_to_start():
            self.runner.fork(samples)
            for sample in samples:
                self.transcripts.start(sample)
            if (group := samples[0].prefix.group).first_version is None:
                group.first_version = self.version

    def _make_room(self) -> np.ndarray:
        """Returns the slots that take the next step."""
        slots = self.transcripts.under_the_limit(np.fromiter(self.scheduler.running, np.int64))
        for sample in self.scheduler.grow(slots, self.transcripts.positions(slots)):
            self.runner.park(sample.slot, self.scheduler.own_pages(sample))
            slots = slots[slots != sample.slot]
        return slots

    def _read_step(self) -> int:
        """Returns the number of tokens that the oldest unread step gave."""
        launch, read = self._unread.popleft()
        tokens, ended = self.transcripts.record(launch, read())
        for sample in map(self.scheduler.sample_in, ended):
            group = sample.prefix.group
            group.rollouts[sample.index] = self.transcripts.rollout(sample)
            self.scheduler.finish(sample)
            self.runner.parked.pop(sample.slot, None)
            if group.is_finished:
                self._finished.append(group)
        return tokens


def steps_ahead(device: torch.device) -> int:
    """A GPU gets its next step before the last is read, so that it never waits for the host."""
    return int(device.type == "cuda")
