"""What each running sequence has produced, in host arrays indexed by slot."""

from typing import NamedTuple

import numpy as np

from rlmath.rollout.interface import Rollout, check_finite
from rlmath.rollout.runner import StepInput, StepOutput
from rlmath.rollout.sampling import draw_uniforms
from rlmath.rollout.scheduler import Sample


class Launch(NamedTuple):
    """A step whose results have not been read. By then, some of its slots may have changed hands."""

    inputs: StepInput
    tenancies: np.ndarray


class Transcripts:
    def __init__(
        self, slots: int, max_new_tokens: int, route_shape: tuple[int, int], stop_ids: frozenset[int]
    ) -> None:
        self.max_new_tokens, self.stop_ids = max_new_tokens, sorted(stop_ids)
        self.launched, self.lengths, self.first_position, self.tenancies = np.zeros((4, slots), np.int64)
        self.uniforms = np.empty((slots, max_new_tokens, 2))
        self.tokens = np.empty((slots, max_new_tokens), np.int64)
        self.logprobs = np.empty((slots, max_new_tokens), np.float32)
        self.experts = np.empty((slots, max_new_tokens, *route_shape), np.int16)

    def start(self, sample: Sample) -> None:
        request, slot = sample.group.request, sample.slot
        self.launched[slot], self.first_position[slot] = 0, len(request.prompt) - 1
        self.uniforms[slot] = draw_uniforms(request, sample.index, self.max_new_tokens)

    def under_the_limit(self, slots: np.ndarray) -> np.ndarray:
        return slots[self.launched[slots] < self.max_new_tokens]

    def positions(self, slots: np.ndarray) -> np.ndarray:
        return self.first_position[slots] + self.launched[slots]

    def launch(self, slots: np.ndarray) -> Launch:
        ages = self.launched[slots]
        inputs = StepInput(slots, self.positions(slots), ages, self.uniforms[slots, ages])
        self.launched[slots] += 1
        return Launch(inputs, self.tenancies[slots])

    def record(self, launch: Launch, output: StepOutput) -> list[int]:
        """Returns the slots that have ended."""
        wanted = self.tenancies[launch.inputs.slots] == launch.tenancies
        slots, ages = launch.inputs.slots[wanted], launch.inputs.ages[wanted]
        self.tokens[slots, ages], self.logprobs[slots, ages] = (
            output.tokens[wanted],
            check_finite(output.logprobs[wanted]),
        )
        self.experts[slots, ages] = output.experts[wanted]
        self.lengths[slots] = ages + 1
        ended = slots[self.have_ended(slots)]
        self.tenancies[ended] += 1
        return ended.tolist()

    def have_ended(self, slots: np.ndarray) -> np.ndarray:
        lengths = self.lengths[slots]
        return np.isin(self.tokens[slots, lengths - 1], self.stop_ids) | (lengths == self.max_new_tokens)

    def rollout(self, sample: Sample) -> Rollout:
        written = np.s_[sample.slot, : self.lengths[sample.slot]]
        tokens = self.tokens[written].tolist()
        assert sample.group.experts is not None
        return Rollout(
            prompt=sample.group.request.prompt,
            tokens=tokens,
            logprobs=self.logprobs[written].copy(),
            experts=np.concatenate([sample.group.experts, self.experts[written]]),
            stop_reason="stop" if tokens[-1] in self.stop_ids else "length",
        )
