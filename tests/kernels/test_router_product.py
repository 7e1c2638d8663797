import pytest
import torch

from rlmath.kernels.router_product import SplitProduct, split_exactly
from tests.helpers import kernel_tolerance, relative_error


def test_three_bf16_terms_hold_an_fp32_weight_exactly():
    torch.manual_seed(0)
    weight = torch.randn(8, 300) * torch.logspace(-9, 3, 8)[:, None]
    assert torch.equal(split_exactly(weight).double().sum(0), weight.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_keep_fp32_accuracy_and_have_gradients(dtype, device):
    torch.manual_seed(0)
    x = torch.randn(70, 2304).to(device, torch.bfloat16).requires_grad_()
    weight, upstream = (
        torch.randn(24, 2304).to(device, dtype).requires_grad_(),
        torch.randn(70, 24).to(device),
    )
    exact_x, exact_weight = (each.detach().double().requires_grad_() for each in (x, weight))
    logits, expected = SplitProduct.apply(x, weight), exact_x @ exact_weight.T
    logits.backward(upstream)
    expected.backward(upstream.double())

    assert relative_error(logits, expected) < kernel_tolerance(torch.float32)
    assert relative_error(x.grad, exact_x.grad) < kernel_tolerance(torch.bfloat16)
    assert relative_error(weight.grad, exact_weight.grad) < kernel_tolerance(torch.bfloat16)
