import pytest
import torch
import torch.nn.functional as F

from rlmath.kernels.dense_swiglu import FusedDenseSwiglu, dense_swiglu_torch
from rlmath.kernels.forget_gate import MIN_LOG_DECAY, FusedGate, forget_gate_torch
from rlmath.kernels.rms_norm import FusedNorm, FusedSumAndNorm, rms_norm_torch, sum_and_norm_torch
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error


def check(kernel, formula, inputs, dtype):
    exact = [x.detach().double().requires_grad_() for x in inputs]
    output, expected = kernel(*inputs), formula(*exact)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())
    assert relative_error(output, expected) < kernel_tolerance(dtype)
    for mine, theirs in zip(inputs, exact, strict=True):
        if mine.requires_grad:
            assert relative_error(mine.grad, theirs.grad) < kernel_tolerance(dtype)


def draw(shape, dtype=torch.float32, trains=True):
    return torch.randn(shape).to(KERNEL_DEVICE, dtype).requires_grad_(trains)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("shape", "gated"), [((3, 2304), False), ((13, 3, 128), True), ((5, 2, 24), True)])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("norm", [rms_norm_torch, pytest.param(FusedNorm.apply, marks=needs_triton)])
def test_the_norm_and_its_gradients_match_float64(norm, dtype, shape, gated, trains):
    def formula(x, weight, gate=None):
        return (
            x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight * (gate.sigmoid() if gated else 1)
        )

    torch.manual_seed(0)
    inputs = [draw(shape, dtype), draw(shape[-1], trains=trains), draw(shape, dtype)][: 2 + gated]
    check(lambda x, weight, gate=None: norm(x, weight, gate, 0.1, dtype), formula, inputs, dtype)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "offsets", [[0.0], [-12.0], [-1e4, -3, 0, 100, 1e6]], ids=["usual", "faint", "extreme"]
)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("gate", [forget_gate_torch, pytest.param(FusedGate.apply, marks=needs_triton)])
def test_the_forget_gate_and_its_gradients_match_float64(gate, dtype, offsets, trains):
    def formula(x, bias, rate):
        return (rate * F.logsigmoid(-x - bias)).clamp(min=MIN_LOG_DECAY)

    torch.manual_seed(0)
    bias, rate = torch.tensor(offsets).repeat(1100 // len(offsets)), 1 + 15 * torch.rand(1100)
    parameters = [x.to(KERNEL_DEVICE).requires_grad_(trains) for x in (bias, rate)]
    check(gate, formula, [draw((3, 1100), dtype), *parameters], dtype)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("has_update", [False, True])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "norm", [sum_and_norm_torch, pytest.param(FusedSumAndNorm.apply, marks=needs_triton)]
)
def test_the_residual_sum_its_norm_and_their_gradients_match_float64(norm, dtype, has_update, trains):
    def formula(x, weight, update=0):
        x = x + update
        return torch.stack([x, x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight])

    def kernel(x, weight, update=None):
        total, normed = norm(x, update, weight, 0.1, dtype)
        assert (total.dtype, normed.dtype) == (torch.float32, dtype)
        return torch.stack([total, normed])

    torch.manual_seed(0)
    check(
        kernel,
        formula,
        [draw((3, 2304)), draw(2304, trains=trains), draw((3, 2304), dtype)][: 2 + has_update],
        dtype,
    )


@pytest.mark.parametrize("inner", [24, 1536])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "swiglu", [dense_swiglu_torch, pytest.param(FusedDenseSwiglu.apply, marks=needs_triton)]
)
def test_the_dense_activation_and_its_gradients_match_float64(swiglu, dtype, inner):
    def formula(wider, up):
        return wider[:, inner:] / (1 + (-wider[:, inner:]).exp()) * up

    torch.manual_seed(0)
    check(
        lambda wider, up: swiglu(wider[:, inner:], up),
        formula,
        [draw((3, n * inner), dtype) for n in (2, 1)],
        dtype,
    )
