"""What every engine takes and returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from rlmath.errors import UserError


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    temperature: float = 1.0
    """Zero is greedy."""
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def is_plain(self) -> bool:
        """Whether a token is drawn from the whole distribution."""
        return self.temperature > 0 and self.top_k is None and self.top_p == 1


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    samples: int
    seed: tuple[int, ...]
    """With a sample's index, this fixes its random numbers, whatever else is in the batch."""
    limits: tuple[int, ...] | None = None
    """The new tokens at which each sample is cut, where that comes before `max_new_tokens`."""

    def limit(self, index: int, max_new_tokens: int) -> int:
        return min(self.limits[index], max_new_tokens) if self.limits else max_new_tokens


@dataclass(frozen=True)
class Rollout:
    prompt: list[int]
    tokens: list[int]
    """The completion, with the end token or the one that completed a stop string, if it has one."""
    logprobs: np.ndarray
    """Of each token, at the sampling temperature (1 when greedy) and before top-k and top-p."""
    experts: np.ndarray | None
    """[prompt + tokens - 1, MoE layers, active]: those chosen for each token that the model was fed."""
    versions: np.ndarray
    """Of the policy that drew each token."""
    stop_reason: Literal["stop", "length"] | None
    """None while it has not ended."""

    def beginning(self, count: int) -> "Rollout":
        """The rollout as it stood after at most `count` new tokens."""
        if count >= len(self.tokens):
            return self
        experts = None if self.experts is None else self.experts[: len(self.prompt) + count - 1]
        tokens, logprobs, versions = self.tokens[:count], self.logprobs[:count], self.versions[:count]
        return Rollout(self.prompt, tokens, logprobs, experts, versions, None)


@dataclass(eq=False)
class Group:
    """A request, and what has been sampled for it. An engine continues from what is there, and adds to it."""

    request: Request
    rollouts: dict[int, Rollout] = field(default_factory=dict)
    """By the sample's index."""
    first_version: int | None = None
    """Of its oldest token, once a sample has started."""

    @property
    def is_finished(self) -> bool:
        return sum(r.stop_reason is not None for r in self.rollouts.values()) == self.request.samples

    def in_order(self) -> list[Rollout]:
        return [self.rollouts[index] for index in range(self.request.samples)]


@dataclass(frozen=True)
class Reserve:
    """The bytes of a GPU that training needs beside an engine that outlives an update."""

    lasting: int
    """What the next update will allocate and keep."""
    passing: int
    """What an update needs while it runs. A paused engine gives this up."""
    ample: int = 0
    """With this much, an update recomputes less."""
    ample_from_tokens: int = 0
    """A smaller update would gain less from that than it costs to move the cache."""

    def room_for(self, tokens: int) -> int:
        return self.lasting + max(self.passing, self.ample * (tokens >= self.ample_from_tokens))


Watcher = Callable[[int], None]
"""Is told how many tokens each decoding step gave, and 0 between prefills. It may raise to stop sampling."""


def check_finite(logprobs: np.ndarray) -> np.ndarray:
    if not np.isfinite(logprobs).all():
        raise UserError(
            "The model has diverged: its log-probs are not finite. Train it again with a lower learning rate."
        )
    return logprobs


class RolloutEngine(Protocol):
    """Is fed groups, starts them in that order as it has room, and returns each when it has finished."""

    version: int
    """What new tokens are marked with."""

    @property
    def is_busy(self) -> bool: ...

    def submit(self, groups: Sequence[Group]) -> None: ...

    def step(self) -> list[Group]: ...

    def transcribe(self) -> None:
        """Adds the rollouts that have not ended to their groups, as far as they have come."""

    def pause(self, room: float) -> None:
        """Lets the weights change, and frees up to `room` bytes of the GPU. Nothing in flight is lost."""

    def resume(self) -> None:
        """Goes on with the weights as they are now. Under FSDP2 every process must call it."""

    def close(self) -> None: ...
