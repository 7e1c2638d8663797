"""One process's part of the routed experts' output. Summed over the processes, it is the whole.

`held` says which experts the matrices are. A token's other choices are left to the other processes.
"""

import torch
from torch import Tensor

from rlmath.kernels.backend import use_triton
from rlmath.kernels.experts import Stored, apply_to_pairs
from rlmath.kernels.experts_step import project_pairs
from rlmath.kernels.pairs import sum_pairs_triton
from rlmath.kernels.routing import Routes, Rule, route, route_triton


def apply_held(
    x: Tensor, chosen: Tensor, weights: Tensor, held: range, gate_up: Stored, down: Stored
) -> Tensor:
    """As `apply_experts`. It waits for the GPU, to learn how many pairs are its own."""
    is_held = (chosen >= held.start) & (chosen < held.stop)
    weights = weights.masked_fill(~is_held, 0)
    # The first pair is always computed, if need be with no weight, so that no product is empty.
    is_held[0, 0].fill_(True)
    pairs = is_held.flatten().nonzero()[:, 0]
    ids, order = (chosen.flatten()[pairs] - held.start).clamp(0, len(held) - 1).int().sort(stable=True)
    return apply_to_pairs(x, ids, pairs[order], weights, gate_up, down)


def held_step(
    x: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    rule: Rule,
    held: range,
    gate_up: Stored,
    down: Stored,
    shared: Tensor,
) -> tuple[Tensor, Tensor]:
    """As `experts_step`. On a GPU its shapes do not depend on the routing, as a CUDA graph needs."""
    if use_triton(x.device):
        routes = route_triton(logits, bias, rule)
        return held_step_triton(x, routes, held, gate_up, down, shared), routes.chosen
    chosen, weights = route(logits.sum(1), bias, rule)
    return apply_held(x, chosen, weights, held, gate_up, down) + shared, chosen


def held_step_triton(
    x: Tensor, routes: Routes, held: range, gate_up: Stored, down: Stored, shared: Tensor
) -> Tensor:
    chosen, own, among = routes.chosen, slice(held.start, held.stop), len(routes.members)
    numbers = torch.arange(max(chosen.numel(), len(held) + 1), dtype=torch.int32, device=x.device)
    # All count as used. One that no token chose has no pairs, and its matrices are not read.
    counts = torch.cat([routes.counts[own], numbers[len(held), None]])
    routes = routes._replace(members=routes.members[own], counts=counts, used=numbers[: len(held)])
    inner = project_pairs(x.contiguous(), routes, gate_up, gated=True, among=among)
    pairs = project_pairs(inner, routes, down, gated=False, among=among)
    places = (
        numbers[: chosen.numel()].view_as(chosen).masked_fill(chosen != chosen.clamp(held[0], held[-1]), -1)
    )
    return sum_pairs_triton(pairs, places, chosen.shape[1], shared)
