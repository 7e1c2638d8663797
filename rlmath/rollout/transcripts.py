"""What each running sequence has produced, in host arrays indexed by slot."""

import numpy as np

from rlmath.rollout.interface import Rollout
from rlmath.rollout.runner import StepInput, StepOutput
from rlmath.rollout.sampling import draw_uniforms
from rlmath.rollout.scheduler import Sample


class Transcripts:
    def __init__(
        self, slots: int, max_new_tokens: int, route_shape: tuple[int, int], stop_ids: frozenset[int]
    ) -> None:
        self.max_new_tokens, self.stop_ids = max_new_tokens, sorted(stop_ids)
        self.ages, self.first_position, self.next_input = np.zeros((3, slots), np.int64)
        self.uniforms = np.empty((slots, max_new_tokens, 2))
        self.tokens = np.empty((slots, max_new_tokens), np.int64)
        self.logprobs = np.empty((slots, max_new_tokens), np.float32)
        self.experts = np.empty((slots, max_new_tokens, *route_shape), np.int16)

    def start(self, sample: Sample) -> None:
        request, slot = sample.group.request, sample.slot
        self.ages[slot] = 0
        self.first_position[slot], self.next_input[slot] = len(request.prompt) - 1, request.prompt[-1]
        self.uniforms[slot] = draw_uniforms(request, sample.index, self.max_new_tokens)

    def inputs(self, slots: np.ndarray) -> StepInput:
        ages = self.ages[slots]
        positions = self.first_position[slots] + ages
        return StepInput(slots, self.next_input[slots], positions, ages, self.uniforms[slots, ages])

    def record(self, slots: np.ndarray, output: StepOutput) -> list[int]:
        """Returns the slots that have ended."""
        ages = self.ages[slots]
        self.tokens[slots, ages] = self.next_input[slots] = output.tokens
        self.logprobs[slots, ages], self.experts[slots, ages] = output.logprobs, output.experts
        self.ages[slots] += 1
        return slots[np.isin(output.tokens, self.stop_ids) | (ages + 1 == self.max_new_tokens)].tolist()

    def rollout(self, sample: Sample) -> Rollout:
        written = np.s_[sample.slot, : self.ages[sample.slot]]
        tokens = self.tokens[written].tolist()
        assert sample.group.experts is not None
        return Rollout(
            prompt=sample.group.request.prompt,
            tokens=tokens,
            logprobs=self.logprobs[written].copy(),
            experts=np.concatenate([sample.group.experts, self.experts[written]]),
            stop_reason="stop" if tokens[-1] in self.stop_ids else "length",
        )
