import pytest
import torch
import torch.nn.functional as F

from rlmath.kernels.experts import apply_experts
from rlmath.kernels.experts_step import experts_step_triton
from rlmath.kernels.fp8 import Matrices, dequantize, dequantize_triton, quantize
from rlmath.kernels.held_experts import apply_held, held_step_triton
from rlmath.kernels.routing import Rule, route_triton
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


def store(weight, fp8):
    """The matrices for a kernel, and the numbers that they stand for."""
    if not fp8:
        return Matrices(weight), weight
    narrow, scale = quantize(weight.detach())
    return Matrices(narrow, scale), narrow.double() * scale[..., None]


@needs_triton
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("tokens", "hidden", "inner"), [(1, 40, 24), (53, 264, 72)])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_decoding_kernels_match_float64(dtype, tokens, hidden, inner, fp8):
    x, _, _, gate_up, down = draw(tokens, hidden, inner, dtype)
    (gate_up, exact_gate_up), (down, exact_down) = store(gate_up, fp8), store(down, fp8)
    bias, shared = torch.tensor([0.0, 0, -9, 0, -9], device=KERNEL_DEVICE), 0.3 * torch.randn_like(x)
    routes = route_triton(torch.randn(tokens, 5, device=KERNEL_DEVICE), bias, Rule(2, True, 2.0))
    expected = token_by_token(
        *in_float64([x, routes.chosen.long(), routes.weights, exact_gate_up, exact_down])
    )
    output = experts_step_triton(x, routes, gate_up, down, shared)
    assert relative_error(output, expected + shared) < kernel_tolerance(dtype)


@pytest.mark.gpu
def test_the_decoding_kernels_reach_experts_past_two_billion_elements():
    x, _, _, gate_up, down = draw(3, 2048, 1024, torch.bfloat16)
    many = [w.new_empty(1030, *w.shape[1:]) for w in (gate_up, down)]
    many[0][-5:], many[1][-5:] = gate_up, down
    routes = route_triton(torch.randn(3, 1030).cuda(), torch.arange(1030.0).cuda(), Rule(2, True, 2.0))
    expected = token_by_token(*in_float64([x, routes.chosen.long() - 1025, routes.weights, gate_up, down]))
    output = experts_step_triton(x, routes, *map(Matrices, many), torch.zeros_like(x))
    assert relative_error(output, expected) < kernel_tolerance(torch.bfloat16)


@needs_triton
def test_fp8_rounds_each_row_at_its_own_scale_to_values_that_bf16_holds():
    torch.manual_seed(0)
    weight = (torch.randn(3, 7, 300) * torch.logspace(-6, 3, 7)[:, None]).to(KERNEL_DEVICE)
    weight[1, 2] = 0
    matrices, exact = store(weight, fp8=True)
    # Three bits of mantissa, and subnormals from 2**-14 of a row's peak or less.
    assert ((exact - weight).abs() <= weight.abs() / 16 + weight.abs().amax(-1, keepdim=True) / 2**17).all()
    assert torch.equal(dequantize(*matrices, torch.bfloat16).double(), exact)
    assert torch.equal(dequantize_triton(*matrices, torch.float32).double(), exact)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=needs_triton)])
def test_training_values_and_gradients_match_float64(fused, dtype, fp8, monkeypatch):
    for kernel in ("swiglu", "pairs", "fp8"):
        monkeypatch.setattr(f"rlmath.kernels.{kernel}.use_triton", lambda device: fused)
    monkeypatch.setattr("rlmath.kernels.pairs.BLOCK", 64)
    ours = [x.requires_grad_(x.is_floating_point()) for x in draw(13, 128, 72, dtype)]
    (gate_up, ours[3]), (down, ours[4]) = store(ours[3], fp8), store(ours[4], fp8)
    exact = in_float64(ours)
    output, expected = apply_experts(*ours[:3], gate_up, down), token_by_token(*exact)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())

    # Five results in a row are rounded on the way.
    tolerance = 2 * kernel_tolerance(dtype)
    assert relative_error(output, expected) < tolerance
    for mine, theirs in zip(ours, exact, strict=True):
        if mine.requires_grad:
            assert relative_error(mine.grad, theirs.grad) < tolerance
    assert fp8 or not ours[3].grad[[2, 4]].any()


def test_on_a_b200_an_expert_with_no_rows_gets_a_gradient_of_zero(monkeypatch):
    def as_on_a_b200(x, matrices, offs):
        is_idle = offs.diff(prepend=offs.new_zeros(1))[:, None, None] == 0
        matrices = matrices.clone()
        matrices.register_hook(lambda gradient: gradient.masked_fill(is_idle, torch.nan))
        groups = x.tensor_split(offs[:-1].tolist())
        return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])

    monkeypatch.setattr(F, "grouped_mm", as_on_a_b200)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    monkeypatch.setattr("rlmath.kernels.grouped_product.use_tensor_cores", lambda *_: True)
    ours = [x.cpu().requires_grad_(x.is_floating_point()) for x in draw(13, 16, 8, torch.float32)]
    exact = in_float64(ours)
    apply_experts(*ours[:3], *map(Matrices, ours[3:])).sum().backward()
    token_by_token(*exact).sum().backward()
    assert relative_error(ours[3].grad, exact[3].grad) < 1e-5
    assert relative_error(ours[4].grad, exact[4].grad) < 1e-5


# No token chooses the expert in the middle part.
PARTS = [range(2), range(2, 3), range(3, 5)]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=needs_triton)])
def test_the_parts_of_held_experts_add_up_to_the_whole_in_training(fused, dtype, monkeypatch):
    monkeypatch.setattr("rlmath.kernels.pairs.use_triton", lambda device: fused)
    ours = [x.requires_grad_(x.is_floating_point()) for x in draw(7, 128, 72, dtype)]
    exact = in_float64(ours)
    output = sum(
        apply_held(*ours[:3], held, *(Matrices(w[held]) for w in ours[3:])).float() for held in PARTS
    )
    expected, upstream = token_by_token(*exact), torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())
    assert relative_error(output, expected) < 2 * kernel_tolerance(dtype)
    for mine, theirs in zip(ours, exact, strict=True):
        if mine.requires_grad:
            assert relative_error(mine.grad, theirs.grad) < 2 * kernel_tolerance(dtype)


@needs_triton
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_parts_of_held_experts_add_up_to_the_whole_in_decoding(dtype):
    x, _, _, *stacks = draw(5, 40, 24, dtype)
    bias, shared = torch.tensor([0.0, 0, -9, 0, 0], device=KERNEL_DEVICE), 0.1 * torch.randn_like(x)
    routes = route_triton(torch.randn(5, 5, device=KERNEL_DEVICE), bias, Rule(2, True, 2.0))
    expected = token_by_token(*in_float64([x, routes.chosen.long(), routes.weights, *stacks]))
    parts = [
        held_step_triton(x, routes, held, *(Matrices(w[held]) for w in stacks), shared) for held in PARTS
    ]
    assert relative_error(sum(p.double() for p in parts), expected + 3 * shared) < kernel_tolerance(dtype)
