"""What every sampler takes and returns."""

from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    samples: int
    seed: tuple[int, ...]
    """With a sample's index, this fixes its random numbers, whatever else is in the batch."""


@dataclass(frozen=True)
class Rollout:
    prompt: list[int]
    tokens: list[int]
    """The completion, with the end token if it has one."""
    logprobs: np.ndarray
    """Of each token, at the sampling temperature (1 when greedy) and before top-k and top-p."""
    experts: np.ndarray | None
    """[prompt + tokens - 1, MoE layers, active]: those chosen for each token that the model was fed."""
    stop_reason: Literal["stop", "length"]


def check_finite(logprobs: np.ndarray) -> np.ndarray:
    if not np.isfinite(logprobs).all():
        raise UserError(
            "The model has diverged: its log-probs are not finite. Train it again with a lower learning rate."
        )
    return logprobs


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Rollout]]:
        """One group for each request, in order, from the policy's weights as they are now."""
        ...
