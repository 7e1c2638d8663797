"""The Kimi Linear rollout engine. It runs in the learner's process, on the learner's weights."""

from collections.abc import Sequence

import numpy as np
import torch

from rlmath.model.copies import CastView
from rlmath.model.kimi import KimiLinear
from rlmath.model.memory import free_memory
from rlmath.rollout.capacity import plan_capacity, prompt_pages, sample_pages
from rlmath.rollout.interface import Request, Rollout, SamplingParams
from rlmath.rollout.runner import Runner
from rlmath.rollout.scheduler import Scheduler
from rlmath.rollout.transcripts import Transcripts


class Engine:
    def __init__(self, network: KimiLinear, stop_ids: frozenset[int], max_batch: int) -> None:
        self.weights, self.stop_ids, self.max_batch = CastView(network), stop_ids, max_batch

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Rollout]]:
        if not requests:
            return []
        self.weights.refresh()
        groups = self._sample(requests, params)
        # The cache and the graphs' memory are garbage by now, and the update needs the room.
        torch.cuda.empty_cache()
        return groups

    def _sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Rollout]]:
        network, limit = self.weights.network, params.max_new_tokens
        capacity = plan_capacity(network, requests, limit, self.max_batch, free_memory(network.device))
        scheduler = Scheduler(requests, capacity, limit)
        runner = Runner(network, capacity, max(map(prompt_pages, requests)) + sample_pages(limit), params)
        transcripts = Transcripts(1 + capacity.running, limit, network.route_shape, self.stop_ids)

        while not scheduler.done:
            self._fill_slots(scheduler, runner, transcripts)
            slots = np.fromiter(scheduler.running, np.int64)
            for slot in transcripts.record(slots, runner.step(transcripts.inputs(slots))):
                sample = scheduler.running[slot]
                scheduler.finish(sample, transcripts.rollout(sample))
        return [
            [group.rollouts[index] for index in range(group.request.samples)] for group in scheduler.groups
        ]

    @staticmethod
    def _fill_slots(scheduler: Scheduler, runner: Runner, transcripts: Transcripts) -> None:
        while True:
            runner.prefill(scheduler.groups_to_prefill())
            samples = scheduler.samples_to_start()
            if not samples:
                return
            runner.fork(samples)
            for sample in samples:
                transcripts.start(sample)
