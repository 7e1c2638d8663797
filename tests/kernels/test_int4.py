import pytest
import torch

from rlmath.errors import UserError
from rlmath.kernels.experts import apply_experts
from rlmath.kernels.experts_step import experts_step_triton, project_pairs
from rlmath.kernels.fp8 import Matrices
from rlmath.kernels.grouped_product import grouped_product_triton, prefers_triton
from rlmath.kernels.held_experts import held_step_triton
from rlmath.kernels.int4 import Int4Matrices, to_levels, widen_triton
from rlmath.kernels.routing import Routes, Rule, route_triton
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error
from tests.kernels.test_experts import draw, in_float64, token_by_token

pytestmark = needs_triton


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["plain", "ptx"])
def dtype(request, monkeypatch):
    """bf16 takes the inline PTX, which is emulated unless there is a GPU."""
    if request.param == torch.bfloat16 and KERNEL_DEVICE.type == "cpu":
        from tests.kernels.ptx import emulate

        emulate(monkeypatch)
    return request.param


def meaning(levels, scales):
    return ((levels.double() - 8) * scales.double().repeat_interleave(32, -1)).bfloat16()


def store(weight):
    """The matrices for a kernel, and the numbers that they stand for."""
    levels, scales = to_levels(weight.detach())
    return Int4Matrices.pack(levels, scales), meaning(levels, scales)


def test_widening_is_exact_for_every_level_in_every_place_at_scales_of_all_sizes(dtype):
    torch.manual_seed(0)
    # Every mantissa and both signs, from zero and the subnormals up.
    bits = (torch.tensor([0, 1, 118, 127, 250, 256 + 120])[:, None] * 128 + torch.arange(128)).flatten()
    values = bits.short().view(torch.bfloat16)
    scales = torch.stack([values[torch.randperm(len(values))] for _ in range(5)], -1).view(3, -1, 5)
    # A level is in each half of a register, in each group.
    levels = torch.rand(3, 256, 5, 2, 16).argsort().transpose(-1, -2).flatten(2).char()
    matrices = Int4Matrices.pack(levels.to(KERNEL_DEVICE), scales.to(KERNEL_DEVICE))
    assert torch.equal(widen_triton(matrices, dtype).cpu(), meaning(levels, scales).to(dtype))
    assert torch.equal(Int4Matrices.pack(levels, scales).widened(dtype), meaning(levels, scales).to(dtype))


@pytest.mark.parametrize("width", [160, pytest.param(2304, marks=pytest.mark.gpu)])
def test_decoding_multiplies_by_exactly_the_weights_that_the_learner_widens(dtype, width):
    torch.manual_seed(0)
    matrices, exact = store(torch.randn(1, 24, width, device=KERNEL_DEVICE))
    # Each token chooses the one expert, and picks out one column of it.
    pairs = torch.arange(width, device=KERNEL_DEVICE).int()
    routes = Routes(0 * pairs[:, None], pairs.float(), pairs[None], pairs.new_tensor([width, 1]), pairs[:1])
    picked = project_pairs(torch.eye(width, dtype=dtype, device=KERNEL_DEVICE), routes, matrices, gated=False)
    assert torch.equal(picked.T, exact[0].to(dtype))


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner"),
    [(1, 32, 32), (53, 160, 96), *(pytest.param(n, 2304, 1024, marks=pytest.mark.gpu) for n in (9, 70, 100))],
)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_decoding_kernels_match_float64(dtype, tokens, hidden, inner):
    x, _, _, gate_up, down = draw(tokens, hidden, inner, dtype)
    (gate_up, exact_gate_up), (down, exact_down) = store(gate_up), store(down)
    bias, shared = torch.tensor([0.0, 0, -9, 0, -9], device=KERNEL_DEVICE), 0.3 * torch.randn_like(x)
    routes = route_triton(torch.randn(tokens, 5, device=KERNEL_DEVICE), bias, Rule(2, True, 2.0))
    expected = token_by_token(
        *in_float64([x, routes.chosen.long(), routes.weights, exact_gate_up, exact_down])
    )
    output = experts_step_triton(x, routes, gate_up, down, shared)
    assert relative_error(output, expected + shared) < kernel_tolerance(dtype)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_split_experts_add_up_when_their_pairs_just_fill_a_tile_or_just_overflow_it(dtype):
    counts = torch.tensor([8, 9, 0, 32, 33], device=KERNEL_DEVICE)
    x, _, _, *stacks = draw(int(counts.sum()), 160, 32, dtype)
    stored, exact = zip(*map(store, stacks), strict=True)
    logits = torch.eye(5, device=KERNEL_DEVICE).repeat_interleave(counts, 0)
    routes = route_triton(logits, 0 * logits[0], Rule(1, False, 1.0))
    expected = token_by_token(*in_float64([x, routes.chosen.long(), routes.weights, *exact]))
    parts = [
        held_step_triton(
            x, routes, held, *(each.some(slice(held.start, held.stop)) for each in stored), 0 * x
        )
        for held in (range(3), range(3, 5))
    ]
    assert relative_error(sum(parts), expected) < kernel_tolerance(dtype)


@pytest.mark.gpu
def test_a_captured_step_follows_new_routes():
    x, _, _, gate_up, down = draw(40, 256, 128, torch.bfloat16)
    gate_up, down, logits = store(gate_up)[0], store(down)[0], torch.randn(40, 5).cuda()

    def step():
        routes = route_triton(logits, torch.zeros_like(logits[0]), Rule(2, True, 2.0))
        return experts_step_triton(x, routes, gate_up, down, torch.zeros_like(x))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    logits.normal_()
    graph.replay()
    assert torch.equal(captured, step())


@pytest.mark.gpu
def test_widening_reaches_past_two_billion_elements():
    last, exact = store(torch.randn(1, 1024, 2048).cuda())
    assert torch.equal(Int4Matrices.join([last] * 1030).widened(torch.bfloat16)[-1:], exact)


@pytest.mark.parametrize("sizes", [[0, 130, 0, 128, 1, 0], [3]])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_grouped_product_gives_each_expert_its_own_rows(dtype, transposed, sizes):
    torch.manual_seed(0)
    x, matrices = torch.randn(sum(sizes), 72), torch.randn(len(sizes), 72, 136)
    x, matrices = x.to(KERNEL_DEVICE, dtype), matrices.to(KERNEL_DEVICE, dtype)
    bounds = torch.tensor([0, *sizes], device=KERNEL_DEVICE).cumsum(0).int()
    expected = torch.cat(
        [rows.double() @ m.double() for rows, m in zip(x.split(sizes), matrices, strict=True)]
    )
    output = grouped_product_triton(x, matrices.mT.contiguous().mT if transposed else matrices, bounds)
    assert relative_error(output, expected) < kernel_tolerance(dtype)


@pytest.mark.parametrize(("packed", "product"), [(True, "torch"), (True, "triton"), (False, "triton")])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_training_on_frozen_experts_matches_float64(dtype, packed, product, monkeypatch):
    monkeypatch.setattr("rlmath.kernels.experts.prefers_triton", lambda x: product == "triton")
    monkeypatch.setattr("rlmath.kernels.int4.use_triton", lambda device: True)
    x, chosen, weights, *stacks = draw(13, 96, 32, dtype)
    stored, numbers = zip(*(store(w) if packed else (Matrices(w), w) for w in stacks), strict=True)
    exact = in_float64([x.requires_grad_(), chosen, weights.requires_grad_(), *numbers])
    output, expected = apply_experts(x, chosen, weights, *stored), token_by_token(*exact)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())
    for ours, theirs in ((output, expected), (x.grad, exact[0].grad), (weights.grad, exact[2].grad)):
        # Five results in a row are rounded on the way.
        assert relative_error(ours, theirs) < 2 * kernel_tolerance(dtype)


def test_the_triton_product_is_for_cards_where_torch_loops_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr("rlmath.kernels.grouped_product.use_triton", lambda device: True)
    monkeypatch.delenv("RLMATH_GROUPED_GEMM", raising=False)

    def on(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
        return prefers_triton(torch.empty(0, dtype=torch.bfloat16))

    assert [card for card in (80, 86, 89, 90, 100, 120) if on(card)] == [80, 86, 89, 120]
    monkeypatch.setenv("RLMATH_GROUPED_GEMM", "triton")
    assert on(90)
    monkeypatch.setenv("RLMATH_GROUPED_GEMM", "Triton")
    with pytest.raises(UserError, match="RLMATH_GROUPED_GEMM is 'Triton'"):
        on(86)
