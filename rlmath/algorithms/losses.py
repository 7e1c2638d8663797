"""Per-token losses, and the weights that average them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class LossInputs:
    """One entry for each completion token. Only `logprobs` has a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    """The learner's, before this step's first update."""
    rollout_logprobs: Tensor
    """The sampler's."""
    reference_logprobs: Tensor | None
    advantages: Tensor


class TokenLoss(NamedTuple):
    loss: Tensor
    clipped: Tensor


def kl_estimate(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Estimates KL(p || other) without bias from tokens that p drew, and is never negative."""
    log_ratio = other_logprobs - logprobs
    return log_ratio.expm1() - log_ratio


def grpo_loss(
    inputs: LossInputs, clip_low: float, clip_high: float, importance_cap: float | None, kl_coef: float
) -> TokenLoss:
    ratio = (inputs.logprobs - inputs.old_logprobs).exp()
    gain = ratio * inputs.advantages
    clipped_gain = ratio.clamp(1 - clip_low, 1 + clip_high) * inputs.advantages
    loss = -torch.minimum(gain, clipped_gain)
    if importance_cap is not None:
        # Truncated importance sampling: the tokens came from the sampler, which rounds differently.
        loss = loss * (inputs.old_logprobs - inputs.rollout_logprobs).exp().clamp(max=importance_cap)
    if inputs.reference_logprobs is not None:
        loss = loss + kl_coef * kl_estimate(inputs.logprobs, inputs.reference_logprobs)
    return TokenLoss(loss, clipped_gain < gain)


def token_weights(
    lengths: Tensor, average: Literal["sequence", "token"], sequences: int, tokens: int
) -> Tensor:
    """The weight of each token in sequences of these lengths. The counts are of the whole mini-batch."""
    if average == "sequence":
        return 1 / (lengths * sequences)
    return torch.full(lengths.shape, 1 / tokens, device=lengths.device)
