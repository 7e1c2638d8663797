import pytest
import torch

from rlmath.kernels.add_norm import add_norm_torch, add_norm_triton
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error


@pytest.mark.parametrize("width", [24, 2304])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("kernel", [add_norm_torch, pytest.param(add_norm_triton, marks=needs_triton)])
def test_the_sum_stays_in_fp32_and_its_norm_matches_float64(kernel, dtype, width):
    torch.manual_seed(0)
    residual, update = torch.randn(2, 3, width, device=KERNEL_DEVICE)
    update, weight = update.to(dtype), torch.randn(width).to(KERNEL_DEVICE, dtype)
    total = residual.double() + update
    expected = total / (total.square().mean(1, keepdim=True) + 0.1).sqrt() * weight
    assert relative_error(kernel(residual, update, weight, 0.1), expected) < kernel_tolerance(dtype)
    assert relative_error(residual, total) < 1e-7
