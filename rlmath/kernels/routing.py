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


def route(logits: Tensor, bias: Tensor, rule: Rule, replayed: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Replay fixes only the choice. The weights are computed anew, so that the router still learns."""
    scores = logits if rule.is_softmax else logits.sigmoid()
    if replayed is None:
        chosen = (scores.detach() + bias).topk(rule.active, sorted=False).indices
    else:
        chosen = replayed.long()
    weights = scores.gather(1, chosen)
    if rule.is_softmax:
        weights = weights.softmax(1)
    elif rule.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen, weights * rule.scale


def route_triton(logits: Tensor, bias: Tensor, rule: Rule) -> Routes:
    """logits: [tokens, experts]; bias: the same, or [experts]."""
    tokens, experts = logits.shape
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
        BIAS_STRIDE=experts if bias.dim() == 2 else 0,
        ACTIVE=rule.active,
        NORMALIZE=rule.normalize,
        SCALE=rule.scale,
        SOFTMAX=rule.is_softmax,
        BLOCK=tile(experts),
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
    BIAS_STRIDE: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ACTIVE: tl.constexpr,
) -> None:
    token, expert, choice = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BLOCK_ACTIVE)
    exists, is_choice = expert < EXPERTS, choice < ACTIVE
    merit = tl.load(logits + token * EXPERTS + expert, exists, other=0.0)
    merit = tl.clamp(merit, -1e30, 1e30, tl.PropagateNan.ALL) if SOFTMAX else tl.sigmoid(merit)
    merit += tl.load(bias + token * BIAS_STRIDE + expert, exists, other=float("-inf"))
    # With NaN, or too many barred, the choices must still be distinct, or the experts' lists would overflow.
    merit = tl.where(merit == merit, merit, 0.0)
    merit = tl.where(exists, tl.maximum(merit, -1e38), merit)

    ids = tl.zeros([BLOCK_ACTIVE], tl.int32)
    for rank in tl.static_range(ACTIVE):
        best = tl.argmax(merit, 0)
        ids = tl.where(choice == rank, best, ids)
        merit = tl.where(expert == best, float("-inf"), merit)
    scores = tl.load(logits + token * EXPERTS + ids)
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
