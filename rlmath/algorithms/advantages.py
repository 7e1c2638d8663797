"""From rewards to advantages."""

from torch import Tensor


def group_normalized(rewards: Tensor) -> Tensor:
    """GRPO's estimator on [groups, samples]. NaN is a sample that no reward applies to, and gets 0."""
    centered = (rewards - rewards.nanmean(1, keepdim=True)).nan_to_num()
    degrees_of_freedom = ((~rewards.isnan()).sum(1, keepdim=True) - 1).clamp(min=1)
    deviation = (centered.square().sum(1, keepdim=True) / degrees_of_freedom).sqrt()
    return centered / (deviation + 1e-4)
