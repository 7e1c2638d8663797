import pytest
import torch

from rlmath.kernels.swiglu_step import swiglu_step_torch, swiglu_step_triton
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error


@pytest.mark.parametrize("inner", [24, 1536])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("step", [swiglu_step_torch, pytest.param(swiglu_step_triton, marks=needs_triton)])
def test_the_activation_matches_float64(step, dtype, inner):
    torch.manual_seed(0)
    gate, up = (torch.randn(3, n * inner).to(KERNEL_DEVICE, dtype)[:, -inner:] for n in (2, 1))
    expected = gate.double() / (1 + (-gate.double()).exp()) * up
    assert relative_error(step(gate, up), expected) < kernel_tolerance(dtype)
