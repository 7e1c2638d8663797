"""What a network scores: prompts and their completions, packed end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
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
        lengths = [input_length(episode) for episode in episodes]
        # NumPy reads a list several times as fast as torch does, and the GPU waits for the first batch.
        inputs = np.concatenate([episode.prompt + episode.tokens[:-1] for episode in episodes])
        ends = zip(episodes, accumulate(lengths), strict=True)
        scored = np.concatenate([np.arange(end - len(episode.tokens), end) for episode, end in ends])
        routes = [episode.experts for episode in episodes if episode.experts is not None]
        return cls(
            inputs=send(inputs, device),
            packing=Packing(lengths, device),
            scored=send(scored, device),
            targets=send(np.array([token for episode in episodes for token in episode.tokens]), device),
            experts=send(np.concatenate(routes), device) if routes else None,
        )


def input_length(episode: Episode) -> int:
    return len(episode.prompt) + len(episode.tokens) - 1
