import pytest
import torch

from rlmath.kernels.group_bias import group_bias_torch, group_bias_triton
from tests.helpers import KERNEL_DEVICE, needs_triton

pytestmark = pytest.mark.parametrize(
    "group_bias", [group_bias_torch, pytest.param(group_bias_triton, marks=needs_triton)]
)


@pytest.mark.parametrize(("groups", "size", "kept"), [(8, 16, 4), (5, 3, 2), (4, 2, 1)])
def test_the_groups_with_the_best_two_experts_keep_their_bias(group_bias, groups, size, kept):
    torch.manual_seed(0)
    logits, bias = torch.randn(6, groups * size), torch.rand(groups * size) - 1.5
    expected = torch.full((6, groups, size), -torch.inf)
    for token, scores in enumerate((logits.double().sigmoid() + bias).view(6, groups, size).tolist()):
        best = sorted(range(groups), key=lambda group: sum(sorted(scores[group])[-2:]))[-kept:]
        expected[token, best] = bias.view(groups, size)[best]
    output = group_bias(logits.to(KERNEL_DEVICE), bias.to(KERNEL_DEVICE), groups, kept)
    assert torch.equal(output.cpu(), expected.flatten(1))


def test_ties_and_a_diverged_model_keep_as_many_groups(group_bias):
    logits = torch.tensor([0, torch.nan, torch.inf], device=KERNEL_DEVICE)[:, None].repeat(1, 15)
    assert (group_bias(logits, torch.zeros_like(logits[0]), 5, 2) == 0).sum(1).tolist() == [6, 6, 6]
