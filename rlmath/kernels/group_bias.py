"""Grouped routing: a token may use only the groups of experts whose two best score highest."""

from __future__ import annotations

import torch
from torch import Tensor

from rlmath.kernels.backend import tl, triton, use_triton


def group_bias(logits: Tensor, bias: Tensor, groups: int, kept: int) -> Tensor:
    """Each token's own bias, as [tokens, experts]: `bias` in its `kept` groups, and -inf in the others."""
    compute = group_bias_triton if use_triton(logits.device) else group_bias_torch
    return compute(logits.detach(), bias, groups, kept)


def group_bias_torch(logits: Tensor, bias: Tensor, groups: int, kept: int) -> Tensor:
    merit = (logits.sigmoid() + bias).unflatten(1, (groups, -1)).topk(2).values.sum(-1)
    barred = torch.full_like(merit, -torch.inf).scatter(1, merit.topk(kept).indices, 0)
    return (barred[..., None] + bias.view(groups, -1)).flatten(1)


def group_bias_triton(logits: Tensor, bias: Tensor, groups: int, kept: int) -> Tensor:
    output, size = logits.new_empty(logits.shape), len(bias) // groups
    _group_kernel[(len(logits),)](
        *(logits.contiguous(), bias, output),
        GROUPS=groups,
        SIZE=size,
        KEPT=kept,
        BLOCK_GROUPS=triton.next_power_of_2(groups),
        BLOCK=triton.next_power_of_2(size),
        num_warps=1,
    )
    return output


@triton.jit()
def _group_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    group, member = tl.arange(0, BLOCK_GROUPS), tl.arange(0, BLOCK)[None, :]
    experts, exists = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
    cells = tl.program_id(0).to(tl.int64) * GROUPS * SIZE + experts
    offsets = tl.load(bias + experts, exists, other=float("-inf"))
    scores = tl.sigmoid(tl.load(logits + cells, exists, other=0.0)) + offsets
    # A diverged model must still keep as many groups, or it would have too few experts to choose from.
    scores = tl.where(scores == scores, scores, 0.0)
    best, place = tl.max(scores, 1, return_indices=True)
    merit = best + tl.max(tl.where(member == place[:, None], float("-inf"), scores), 1)
    is_earlier = group[None, :] < group[:, None]
    is_beaten = tl.where(is_earlier, merit[None, :] >= merit[:, None], merit[None, :] > merit[:, None])
    is_kept = tl.sum(is_beaten.to(tl.int32), 1) < KEPT
    tl.store(output + cells, tl.where(is_kept[:, None], offsets, float("-inf")), exists)
