import pytest
import torch

from rlmath.kernels.packing import Packing
from rlmath.kernels.short_conv import short_conv
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error
from tests.kernels.oracles import convolve


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=needs_triton)])
def test_packed_values_and_gradients_match_each_sequence_alone(fused, dtype, monkeypatch):
    monkeypatch.setattr("rlmath.kernels.short_conv.use_triton", lambda device: fused)
    torch.manual_seed(0)
    lengths = [2, 70, 1, 5]
    x = torch.randn(sum(lengths), 200).to(KERNEL_DEVICE, dtype).requires_grad_()
    weight = torch.randn(200, 4, device=KERNEL_DEVICE, requires_grad=True)
    exact_x, exact_weight = (each.detach().double().cpu().requires_grad_() for each in (x, weight))

    output = short_conv(x, weight, Packing(lengths, KERNEL_DEVICE))
    expected = torch.cat([convolve(part, exact_weight) for part in exact_x.split(lengths)])
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double().cpu())

    for ours, theirs in [(output, expected), (x.grad, exact_x.grad), (weight.grad, exact_weight.grad)]:
        assert relative_error(ours, theirs) < kernel_tolerance(dtype)
