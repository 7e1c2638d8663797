import pytest
import torch
import torch.nn.functional as F

from rlmath.kernels.packing import Packing
from rlmath.kernels.short_conv import short_conv
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error
from tests.kernels.oracles import convolve


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=needs_triton)])
@pytest.mark.parametrize(("width", "unit_dim"), [(4, 0), (4, 40), (1, 0)])
def test_packed_values_and_gradients_match_each_sequence_alone(width, unit_dim, fused, dtype, monkeypatch):
    monkeypatch.setattr("rlmath.kernels.short_conv.BLOCK_TOKENS", 8)
    monkeypatch.setattr("rlmath.kernels.short_conv.use_triton", lambda device: fused)
    torch.manual_seed(0)
    lengths = [2, 13, 2, 1, 7]
    x = torch.randn(sum(lengths), 200).to(KERNEL_DEVICE, dtype).requires_grad_()
    weight = torch.randn(200, width, device=KERNEL_DEVICE, requires_grad=True)
    exact_x, exact_weight = (each.detach().double().cpu().requires_grad_() for each in (x, weight))

    among_others = F.pad(x, (16, 8), value=torch.nan)[:, 16:-8]
    output = short_conv(among_others, weight, Packing(lengths, KERNEL_DEVICE), unit_dim)
    expected = torch.cat([convolve(part, exact_weight) for part in exact_x.split(lengths)])
    if unit_dim:
        expected = F.normalize(expected.unflatten(1, (-1, unit_dim)), dim=-1).flatten(1)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double().cpu())

    for ours, theirs in [(output, expected), (x.grad, exact_x.grad), (weight.grad, exact_weight.grad)]:
        assert relative_error(ours, theirs) < kernel_tolerance(dtype)
