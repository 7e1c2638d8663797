"""Chooses each token's experts. The decoding kernel also lists each expert's tokens, with no host sync."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton


class Rule(NamedTuple):
    active: int
    normalize: bool
    scale: float
    is_softmax: bool = False
    """Then the weights are a softmax over the chosen experts. Otherwise each expert's score is a sigmoid."""
    groups: int = 1
    kept_groups: int = 1
    """A token chooses within this many groups of experts: those whose two best have the most merit."""


class Routes(NamedTuple):
    """A pair is one choice of one token, numbered as in `chosen`."""

    chosen: Tensor
    """[tokens, active]"""
    weights: Tensor
    """[tokens, active]"""
    members: Tensor
    """[experts, tokens]: each expert's pairs, in any order."""
    counts: Tensor
    """[experts + 1]: how many pairs each expert has, and last, how many experts have any."""
    used: Tensor
    """Those experts."""


def route(
    logits: Tensor, bias: Tensor | None, rule: Rule, replayed: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """An expert's merit is its score plus its `bias`, which counts for the choice alone.

    Replay fixes only the choice. The weights are computed anew, so that the router still learns.
    """
    scores = logits if rule.is_softmax else logits.sigmoid()
    if replayed is None:
        merit = scores.detach() if bias is None else scores.detach() + bias
        chosen = _bar_groups_torch(merit, rule).topk(rule.active, sorted=False).indices
    else:
        chosen = replayed.long()
    weights = scores.gather(1, chosen)
    if rule.is_softmax:
        weights = weights.softmax(1)
    elif rule.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen, weights * rule.scale


def _bar_groups_torch(merit: Tensor, rule: Rule) -> Tensor:
    if rule.kept_groups == rule.groups:
        return merit
    by_group = merit.unflatten(1, (rule.groups, -1))
    worth = by_group.topk(2).values.sum(-1)
    barred = torch.full_like(worth, -torch.inf).scatter(1, worth.topk(rule.kept_groups).indices, 0)
    return (by_group + barred[..., None]).flatten(1)


def route_triton(logits: Tensor, bias: Tensor | None, rule: Rule) -> Routes:
    """logits: [tokens, experts], or [tokens, terms, experts] to be summed over the terms."""
    tokens, experts = len(logits), logits.shape[-1]
    groups = rule.groups if rule.kept_groups < rule.groups else 1
    counts = torch.zeros(experts + 1, dtype=torch.int32, device=logits.device)
    routes = Routes(
        chosen=counts.new_empty(tokens, rule.active),
        weights=logits.new_empty(tokens, rule.active),
        members=counts.new_empty(experts, tokens),
        counts=counts,
        used=counts.new_empty(min(experts, tokens * rule.active)),
    )
    _route_kernel[(tokens,)](
        logits.contiguous(),
        bias,
        *routes,
        EXPERTS=experts,
        TERMS=logits.shape[1:-1].numel(),
        GROUP_SIZE=experts // groups,
        KEPT_GROUPS=rule.kept_groups,
        ACTIVE=rule.active,
        NORMALIZE=rule.normalize,
        SCALE=rule.scale,
        SOFTMAX=rule.is_softmax,
        BLOCK_GROUPS=triton.next_power_of_2(groups),
        BLOCK=tile(experts // groups),
        BLOCK_ACTIVE=max(32, tile(rule.active)),
        num_warps=1,
    )
    return routes


@triton.jit()
def _route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    used: tl.tensor,
    EXPERTS: tl.constexpr,
    TERMS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ACTIVE: tl.constexpr,
) -> None:
    """Each group of experts has BLOCK lanes."""
    token, lane, choice = tl.program_id(0), tl.arange(0, BLOCK_GROUPS * BLOCK), tl.arange(0, BLOCK_ACTIVE)
    expert, is_choice = lane // BLOCK * GROUP_SIZE + lane % BLOCK, choice < ACTIVE
    exists = (lane % BLOCK < GROUP_SIZE) & (expert < EXPERTS)
    logits += token * TERMS * EXPERTS
    merit = _sum_terms(logits + expert, exists, TERMS, EXPERTS)
    merit = tl.clamp(merit, -1e30, 1e30, tl.PropagateNan.ALL) if SOFTMAX else tl.sigmoid(merit)
    if bias is not None:
        merit += tl.load(bias + expert, exists, other=0.0)
    # With NaN, or too many barred, the choices must still be distinct, or the experts' lists would overflow.
    merit = tl.where(merit == merit, merit, 0.0)
    if KEPT_GROUPS * GROUP_SIZE < EXPERTS:
        by_group = tl.where(exists, merit, float("-inf")).reshape(BLOCK_GROUPS, BLOCK)
        merit = _bar_groups(by_group, KEPT_GROUPS).reshape(BLOCK_GROUPS * BLOCK)
    merit = tl.where(exists, tl.maximum(merit, -1e38), float("-inf"))

    lanes = tl.zeros([BLOCK_ACTIVE], tl.int32)
    for rank in tl.static_range(ACTIVE):
        best = tl.argmax(merit, 0)
        lanes = tl.where(choice == rank, best, lanes)
        merit = tl.where(lane == best, float("-inf"), merit)
    ids = lanes // BLOCK * GROUP_SIZE + lanes % BLOCK
    scores = _sum_terms(logits + ids, is_choice, TERMS, EXPERTS)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(tl.where(is_choice, scores, float("-inf"))))
    else:
        scores = tl.sigmoid(scores)
    scores = tl.where(is_choice, scores, 0.0)
    if NORMALIZE or SOFTMAX:
        scores /= tl.sum(scores) + 1e-20
    pairs = token * ACTIVE + choice
    tl.store(chosen + pairs, ids, is_choice)
    tl.store(weights + pairs, scores * SCALE, is_choice)

    places = tl.atomic_add(counts + ids, 1, is_choice, sem="relaxed")
    tl.store(members + ids * tl.num_programs(0) + places, pairs, is_choice)
    is_first = is_choice & (places == 0)
    places = tl.atomic_add(counts + EXPERTS + tl.zeros_like(ids), 1, is_first, sem="relaxed")
    tl.store(used + places, ids, is_first)


@triton.jit()
def _sum_terms(cells: tl.tensor, inside: tl.tensor, TERMS: tl.constexpr, EXPERTS: tl.constexpr) -> tl.tensor:
    total = tl.load(cells, inside, other=0.0)
    for term in tl.static_range(1, TERMS):
        total += tl.load(cells + term * EXPERTS, inside, other=0.0)
    return total


@triton.jit()
def _bar_groups(merit: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    """merit: [groups, their experts]. Of two groups that tie, the earlier wins."""
    group, member = tl.arange(0, merit.shape[0]), tl.arange(0, merit.shape[1])
    best, place = tl.max(merit, 1, return_indices=True)
    worth = best + tl.max(tl.where(member[None, :] == place[:, None], float("-inf"), merit), 1)
    is_earlier = group[None, :] < group[:, None]
    is_beaten = tl.where(is_earlier, worth[None, :] >= worth[:, None], worth[None, :] > worth[:, None])
    return tl.where(tl.sum(is_beaten.to(tl.int32), 1)[:, None] < KEPT, merit, float("-inf"))
