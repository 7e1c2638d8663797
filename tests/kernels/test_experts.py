import pytest
import torch
import torch.nn.functional as F

from rlmath.kernels.experts import apply_experts, experts_step_triton
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error


def draw(tokens, hidden, inner, dtype):
    """Of five experts, the first, the middle and the last are sometimes or never chosen."""
    torch.manual_seed(0)
    chosen = torch.tensor([0, 1, 3])[torch.rand(tokens, 3).argsort(1)[:, :2]]
    x, weights = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, 2)
    gate_up = (torch.randn(5, 2 * inner, hidden) / hidden**0.5).to(dtype)
    down = (torch.randn(5, hidden, inner) / inner**0.5).to(dtype)
    return [each.to(KERNEL_DEVICE) for each in (x, chosen, weights, gate_up, down)]


def token_by_token(x, chosen, weights, gate_up, down):
    gate, up = torch.einsum("tkoi,ti->tko", gate_up[chosen], x).chunk(2, dim=-1)
    return torch.einsum("tkoi,tki,tk->to", down[chosen], F.silu(gate) * up, weights)


def in_float64(tensors):
    return [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in tensors]


@needs_triton
@pytest.mark.parametrize(("tokens", "hidden", "inner"), [(1, 40, 24), (37, 264, 72)])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_decoding_kernel_matches_float64(dtype, tokens, hidden, inner):
    inputs = draw(tokens, hidden, inner, dtype)
    expected = token_by_token(*in_float64(inputs))
    assert relative_error(experts_step_triton(*inputs), expected) < kernel_tolerance(dtype)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_training_values_and_gradients_match_float64(dtype):
    ours = [x.requires_grad_(x.is_floating_point()) for x in draw(37, 128, 64, dtype)]
    exact = in_float64(ours)
    output, expected = apply_experts(*ours), token_by_token(*exact)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())

    # Five results in a row are rounded on the way.
    tolerance = 2 * kernel_tolerance(dtype)
    assert relative_error(output, expected) < tolerance
    for mine, theirs in zip(ours, exact, strict=True):
        if mine.requires_grad:
            assert relative_error(mine.grad, theirs.grad) < tolerance
    assert not ours[3].grad[[2, 4]].any()
