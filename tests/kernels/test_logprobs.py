import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlmath.kernels.logprobs import score_tokens
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, relative_error


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_chunks_match_float64_and_the_whole_logits_never_exist(dtype, temperature, monkeypatch):
    monkeypatch.setattr("rlmath.kernels.logprobs.CHUNK_ELEMENTS", 16 * 1000)
    torch.manual_seed(0)
    hidden = torch.randn(100, 16).to(KERNEL_DEVICE, dtype).requires_grad_()
    head = torch.randn(1000, 16).to(dtype).to(KERNEL_DEVICE, torch.float32).requires_grad_()
    targets, upstream = torch.randint(1000, (100,)).to(KERNEL_DEVICE), torch.randn(100).to(KERNEL_DEVICE)

    with LargestTensor() as largest:
        scores = score_tokens(hidden, head, targets, temperature)
        scores.logprobs.backward(upstream)

    exact_hidden, exact_head = (x.detach().double().requires_grad_() for x in (hidden, head))
    expected = torch.distributions.Categorical(logits=exact_hidden @ exact_head.T / temperature)
    expected.log_prob(targets).backward(upstream.double())
    assert largest.elements == 16 * 1000
    # Whatever the operands are, the values have fp32's accuracy.
    assert relative_error(scores.logprobs, expected.log_prob(targets)) < 1e-5
    assert relative_error(scores.entropy, expected.entropy()) < 1e-5
    assert relative_error(hidden.grad, exact_hidden.grad) < kernel_tolerance(dtype)
    assert relative_error(head.grad, exact_head.grad) < kernel_tolerance(dtype)
