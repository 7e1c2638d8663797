"""The first half of a step: choose problems, sample answers, score them, and compare them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlmath.parallel.failures import failing_together
from rlmath.recipe.schema import Recipe
from rlmath.rollout.interface import Rollout, SamplingParams
from rlmath.rollout.sampler import Sampler
from rlmath.run.folder import Metrics
from rlmath.train.collecting.draws import Draw
from rlmath.train.collecting.in_flight import carry_over, save_in_flight
from rlmath.train.collecting.judging import Judge, Record
from rlmath.train.learning.batching import Example
from rlmath.train.rescue import keeping_batch
from rlmath.train.statistics import lag_metrics, length_metrics, reward_metrics


@dataclass(frozen=True)
class Experience:
    """This process's share of a step, with the metrics of the whole."""

    draws: list[Draw]
    examples: list[Example]
    metrics: Metrics
    fresh: list[Rollout] = field(default_factory=list)
    """Under lag, a few rollouts that the current weights alone drew, to check the sampler by."""


def sampling_params(recipe: Recipe) -> SamplingParams:
    spec = recipe.rollout
    return SamplingParams(spec.max_new_tokens, spec.temperature, spec.top_k, spec.top_p)


class Collector(ABC):
    """Every process calls each of its methods, together."""

    def __init__(self, judge: Judge, sampler: Sampler) -> None:
        self.judge, self.sampler, self.deck, self.recipe = judge, sampler, judge.deck, judge.recipe
        self.params = sampling_params(self.recipe)

    @abstractmethod
    def collect(self, step: int) -> Experience:
        """If it fails, the step's groups are still in flight, and `save` keeps them."""

    def in_flight(self) -> list[Draw]:
        return [draw for hand in self.deck.carried.values() for draw in hand]

    def make_room(self, room: float) -> None:  # noqa: B027
        """Frees up to `room` bytes of the GPU, until the next `collect`."""

    def close(self) -> None:  # noqa: B027
        """Lets go of the engine and of all that is in flight."""

    def save(self, checkpoint: Path) -> None:
        save_in_flight(self.in_flight(), checkpoint)

    def restore(self, checkpoint: Path, step: int) -> None:
        self.close()
        self.deck.carried = carry_over(checkpoint, self.deck, step)

    def records(self, experience: Experience) -> list[Record]:
        rows = self.judge.records(experience.draws)
        for row, example in zip(rows, experience.examples, strict=True):
            row["advantage"] = float(example.advantages.mean()) if example.counts else None
        return rows

    def _conclude(
        self, draws: list[Draw], described: Sequence[Draw], step: int
    ) -> tuple[list[Example], Metrics]:
        """`described` are the groups before dynamic sampling, whose replacements select for difficulty."""
        metrics = reward_metrics([draw.scores for draw in described if draw.scores])
        metrics |= length_metrics([rollout for draw in described for rollout in draw.group.in_order()])
        metrics |= lag_metrics([rollout for draw in draws for rollout in draw.group.in_order()], step)
        with failing_together(), keeping_batch(step, lambda: self.judge.records(draws)):
            return self.judge.compare(draws), metrics
