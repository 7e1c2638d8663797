"""What a network scores: prompts and their completions, packed end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from rlmath.kernels.packing import Packing
from rlmath.kernels.transfer import send


class Episode(Protocol):
    @property
    def prompt(self) -> list[int]: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def experts(self) -> np.ndarray | None: ...


@dataclass(frozen=True)
class Demonstration:
    """An episode that was not sampled, and so has no routing to replay."""

    prompt: list[int]
    tokens: list[int]
    experts: None = None


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    """[tokens]: each prompt and its completion, less the last token, from which nothing is predicted."""
    packing: Packing
    scored: Tensor
    """[completion tokens]: the positions in `inputs` that predict them."""
    targets: Tensor
    """[completion tokens]"""
    experts: Tensor | None
    """[tokens, MoE layers, active]: the routing to replay."""

    @classmethod
    def pack(cls, episodes: Sequence[Episode], device: torch.device) -> Self:
        inputs: list[int] = []
        scored: list[int] = []
        for episode in episodes:
            inputs += episode.prompt + episode.tokens[:-1]
            scored += range(len(inputs) - len(episode.tokens), len(inputs))
        routes = [episode.experts for episode in episodes if episode.experts is not None]
        return cls(
            inputs=send(inputs, device),
            packing=Packing([input_length(episode) for episode in episodes], device),
            scored=send(scored, device),
            targets=send([token for episode in episodes for token in episode.tokens], device),
            experts=send(np.concatenate(routes), device) if routes else None,
        )


def input_length(episode: Episode) -> int:
    return len(episode.prompt) + len(episode.tokens) - 1
