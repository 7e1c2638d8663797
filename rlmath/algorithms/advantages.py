"""From rewards to advantages."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AdvantageInputs:
    """Both are [groups, samples], on the CPU."""

    rewards: Tensor
    """NaN where no reward function applies."""
    lengths: Tensor


def group_centered(inputs: AdvantageInputs) -> Tensor:
    return (inputs.rewards - inputs.rewards.nanmean(1, keepdim=True)).nan_to_num()


def group_normalized(inputs: AdvantageInputs) -> Tensor:
    centered = group_centered(inputs)
    deviation = (centered.square().sum(1, keepdim=True) / _others(inputs.rewards)).sqrt()
    return centered / (deviation + 1e-4)


def leave_one_out(inputs: AdvantageInputs) -> Tensor:
    """Each reward less the mean of the others."""
    others = _others(inputs.rewards)
    return group_centered(inputs) * (others + 1) / others


def _others(rewards: Tensor) -> Tensor:
    return ((~rewards.isnan()).sum(1, keepdim=True) - 1).clamp(min=1)


def gae(values: Tensor, rewards: Tensor, lengths: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """`values` is [sequences, longest], padded with zeros. Each reward comes with its last token."""
    errors = gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    errors[torch.arange(len(values)), lengths - 1] += rewards
    for position in reversed(range(values.shape[1] - 1)):
        errors[:, position] += gamma * gae_lambda * errors[:, position + 1]
    return errors
