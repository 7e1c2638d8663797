import pytest
import torch
import torch.nn.functional as F

from rlmath.kernels.routing import Rule, route, route_triton
from tests.helpers import KERNEL_DEVICE, needs_triton, relative_error


@needs_triton
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("shape", "active"), [((9, 256), 8), ((9, 3, 256), 8), ((40, 3, 6), 2)])
def test_routing_takes_the_best_experts_and_lists_their_pairs(shape, active, normalize):
    torch.manual_seed(0)
    logits, bias = torch.randn(shape).to(KERNEL_DEVICE), torch.rand(shape[-1]).to(KERNEL_DEVICE)
    routes = route_triton(logits, bias, Rule(active, normalize, 2.5))

    scores = logits.double().view(shape[0], -1, shape[-1]).sum(1).sigmoid()
    chosen = (scores + bias).topk(active).indices
    weights = scores.gather(1, chosen)
    assert torch.equal(routes.chosen.long(), chosen)
    assert relative_error(routes.weights, 2.5 * (F.normalize(weights, p=1) if normalize else weights)) < 1e-5
    assert sorted(routes.used[: routes.counts[-1]].tolist()) == chosen.unique().tolist()
    for expert, (members, count) in enumerate(zip(routes.members, routes.counts, strict=False)):
        assert sorted(members[:count].tolist()) == (chosen.flatten() == expert).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("choose", [route, pytest.param(route_triton, marks=needs_triton)])
@pytest.mark.parametrize(
    ("groups", "size", "kept", "active"),
    [(8, 16, 4, 8), (8, 64, 4, 8), (5, 3, 2, 4), (4, 2, 1, 2), (3, 5, 3, 4)],
)
def test_a_token_chooses_within_the_groups_whose_best_two_are_best(choose, groups, size, kept, active):
    torch.manual_seed(0)
    # With this bias every merit is negative, and so below that of a group barred with zeros.
    logits, bias = torch.randn(6, groups * size), torch.rand(groups * size) - 2
    rule = Rule(active, False, 1.0, groups=groups, kept_groups=kept)
    chosen, weights, *_ = choose(logits.to(KERNEL_DEVICE), bias.to(KERNEL_DEVICE), rule)
    for ids, merit in zip(chosen.tolist(), (logits.double().sigmoid() + bias).tolist(), strict=True):
        members = [range(group * size, (group + 1) * size) for group in range(groups)]
        members.sort(key=lambda experts: sum(sorted(merit[expert] for expert in experts)[-2:]))
        allowed = sorted((expert for group in members[-kept:] for expert in group), key=merit.__getitem__)
        assert sorted(ids) == sorted(allowed[-active:])
    assert relative_error(weights.cpu(), logits.double().sigmoid().gather(1, chosen.long().cpu())) < 1e-5


@needs_triton
@pytest.mark.parametrize("logit", [0.0, torch.nan, torch.inf])
@pytest.mark.parametrize(("groups", "kept", "barred"), [(1, 1, 0), (1, 1, 13), (5, 2, 0), (5, 1, 0)])
def test_ties_a_diverged_model_and_too_few_allowed_still_give_distinct_experts(logit, groups, kept, barred):
    logits, bias = torch.full((3, 15), logit, device=KERNEL_DEVICE), torch.zeros(15, device=KERNEL_DEVICE)
    bias[:barred] = -torch.inf
    chosen = route_triton(logits, bias, Rule(4, True, 1.0, groups=groups, kept_groups=kept)).chosen
    assert all(len(set(row) & set(range(15))) == 4 for row in chosen.tolist())
