from unittest.mock import patch

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlmath.kernels.backend import _is_recent
from rlmath.kernels.logprobs import matmul_fp32, score_tokens
from rlmath.kernels.softmax import logit_gradient_torch, score_logits_torch
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        # Triton's interpreter views tensors as bytes.
        if isinstance(result, torch.Tensor) and result.dtype != torch.uint8:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.fixture(params=[pytest.param(False, id="torch"), pytest.param(True, id="triton", marks=needs_triton)])
def backend(request, monkeypatch):
    monkeypatch.setattr("rlmath.kernels.logprobs.use_triton", lambda device: request.param)
    monkeypatch.setattr("rlmath.kernels.softmax.MAX_BLOCK", 512)


def weighted(logprobs, entropy, upstream, used):
    outputs = {"logprobs": logprobs * upstream, "entropy": entropy * upstream.flip(0)}
    return sum(outputs[name].sum() for name in used.split("+"))


@pytest.mark.parametrize(
    ("temperature", "used"),
    [(1.0, "logprobs"), (0.7, "logprobs"), (0.7, "logprobs+entropy"), (1.0, "entropy")],
)
@pytest.mark.parametrize("trains_head", [True, False])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_chunks_match_float64_and_the_whole_logits_never_exist(
    dtype, trains_head, temperature, used, backend, monkeypatch
):
    monkeypatch.setattr("rlmath.kernels.logprobs.CHUNK_ELEMENTS", 16 * 1000)
    torch.manual_seed(0)
    hidden = torch.randn(36, 16).to(KERNEL_DEVICE, dtype).requires_grad_()
    head = torch.randn(1000, 16).to(dtype).to(KERNEL_DEVICE, torch.float32).requires_grad_(trains_head)
    targets, upstream = torch.randint(1000, (36,)).to(KERNEL_DEVICE), torch.randn(36).to(KERNEL_DEVICE)

    with LargestTensor() as largest:
        scores = score_tokens(hidden, head, targets, temperature)
        weighted(*scores, upstream, used).backward()

    exact_hidden, exact_head = (x.detach().double().requires_grad_() for x in (hidden, head))
    expected = torch.distributions.Categorical(logits=exact_hidden @ exact_head.T / temperature)
    weighted(expected.log_prob(targets), expected.entropy(), upstream, used).backward()
    assert largest.elements == 16 * 1000
    # Whatever the operands are, the values have fp32's accuracy.
    assert relative_error(scores.logprobs, expected.log_prob(targets)) < 1e-5
    assert relative_error(scores.entropy, expected.entropy()) < 1e-5
    assert relative_error(hidden.grad, exact_hidden.grad) < kernel_tolerance(dtype)
    if trains_head:
        assert relative_error(head.grad, exact_head.grad) < kernel_tolerance(dtype)


@pytest.mark.parametrize("spread", [1e-3, 300.0])
@pytest.mark.parametrize("vocabulary", [7, 1100, pytest.param(163840, marks=pytest.mark.gpu)])
def test_flat_and_peaked_rows_match_float64_and_a_broken_one_is_not_finite(vocabulary, spread, backend):
    torch.manual_seed(0)
    with KERNEL_DEVICE:
        # Each row picks out one column of the head, so the logits are exact.
        hidden, head = torch.eye(4), (spread * torch.randn(vocabulary, 4) - 500).requires_grad_()
        targets = torch.tensor([0, vocabulary - 1, head[:, 2].argmax(), head[:, 3].argmin()])
    scores = score_tokens(hidden, head, targets, 1)
    (scores.logprobs + scores.entropy).sum().backward()

    exact = head.detach().double().requires_grad_()
    expected = torch.distributions.Categorical(logits=exact.T)
    (expected.log_prob(targets) + expected.entropy()).sum().backward()
    assert relative_error(scores.logprobs, expected.log_prob(targets)) < 1e-5
    assert scores.entropy.tolist() == pytest.approx(expected.entropy().tolist(), abs=1e-4)
    assert relative_error(head.grad, exact.grad) < 1e-4

    hidden[1, 1] = torch.nan
    assert score_tokens(hidden, head, targets, 1).logprobs.isnan().tolist() == [False, True, False, False]


def test_an_entropy_that_no_loss_uses_is_left_out_of_the_backward_pass():
    hidden, head = (torch.randn(rows, 4, requires_grad=True) for rows in (3, 5))
    scores = score_tokens(hidden, head, torch.arange(3), 1)
    with patch("rlmath.kernels.logprobs.logit_gradient_torch", wraps=logit_gradient_torch) as gradient:
        scores.logprobs.sum().backward()
    *_, grad_entropy, _ = gradient.call_args.args
    assert grad_entropy is None


@pytest.mark.parametrize(("capability", "mixed_products"), [((7, 5), 0), ((8, 0), 1)])
def test_only_ampere_and_later_are_asked_for_fp32_from_bf16(capability, mixed_products, monkeypatch):
    """torch refuses that product on an older card."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("rlmath.kernels.backend._is_recent", _is_recent.__wrapped__)
    with FakeTensorMode(), patch("torch.mm", wraps=torch.mm) as mm:
        square = torch.empty(4, 4, dtype=torch.bfloat16, device="cuda")
        assert matmul_fp32(square, square).dtype == torch.float32
    assert sum("out_dtype" in call.kwargs for call in mm.call_args_list) == mixed_products


def test_a_masked_or_hopeless_token_leaves_the_entropy_s_gradient_finite():
    logits = torch.tensor([[0.0, 1.0, -500.0, -torch.inf]], requires_grad=True)
    score_logits_torch(logits, torch.tensor([0]), 0.5).entropy.backward()
    likely = torch.tensor([0.0, 1.0], requires_grad=True)
    torch.distributions.Categorical(logits=likely / 0.5).entropy().backward()
    assert logits.grad[0].tolist() == pytest.approx([*likely.grad.tolist(), 0, 0], abs=1e-6)
