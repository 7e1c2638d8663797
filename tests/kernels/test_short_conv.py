import pytest
import torch
import torch.nn.functional as F

from rlmath.kernels.packing import Packing
from rlmath.kernels.short_conv import short_conv, short_conv_step_torch, short_conv_step_triton
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error


def convolve(x, weight):
    padded = F.pad(x.T, (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], groups=len(weight))).T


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


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "step", [short_conv_step_torch, pytest.param(short_conv_step_triton, marks=needs_triton)]
)
def test_steps_continue_from_the_tails_of_packed_prefixes(step, dtype):
    torch.manual_seed(0)
    lengths, channels = [5, 1, 3], 600
    prefixes = torch.randn(sum(lengths), channels).to(KERNEL_DEVICE, dtype)
    later = torch.randn(5, 3, channels).to(prefixes)
    weight = torch.randn(channels, 4, device=KERNEL_DEVICE)
    slots = torch.tensor([3, 0, 1], device=KERNEL_DEVICE)
    tails = prefixes.new_full((4, 3, channels), torch.nan)
    tails[slots] = Packing(lengths, KERNEL_DEVICE).tails(prefixes, 3)

    outputs = torch.stack([step(x, weight, tails, slots) for x in later])

    for row, prefix in enumerate(prefixes.split(lengths)):
        expected = convolve(torch.cat([prefix, later[:, row]]).double().cpu(), weight.double().cpu())
        assert relative_error(outputs[:, row], expected[-5:]) < kernel_tolerance(dtype)
    assert tails[2].isnan().all()
