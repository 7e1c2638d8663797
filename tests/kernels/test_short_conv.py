import pytest
import torch

from rlmath.kernels.packing import Packing
from rlmath.kernels.short_conv import short_conv
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, relative_error
from tests.kernels.oracles import convolve


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_packed_values_and_gradients_match_each_sequence_alone(dtype):
    torch.manual_seed(0)
    lengths = [2, 70, 1, 5]
    x = torch.randn(sum(lengths), 1536).to(KERNEL_DEVICE, dtype).requires_grad_()
    weight = torch.randn(1536, 4, device=KERNEL_DEVICE, requires_grad=True)
    exact_x, exact_weight = (each.detach().double().cpu().requires_grad_() for each in (x, weight))

    output = short_conv(x, weight, Packing(lengths, KERNEL_DEVICE))
    expected = torch.cat([convolve(part, exact_weight) for part in exact_x.split(lengths)])
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double().cpu())

    for ours, theirs in [(output, expected), (x.grad, exact_x.grad), (weight.grad, exact_weight.grad)]:
        assert relative_error(ours, theirs) < kernel_tolerance(dtype)
