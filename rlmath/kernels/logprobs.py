"""Log-probs of given tokens, in fp32, a few rows of logits at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlmath.kernels.backend import suits_tensor_cores, use_triton
from rlmath.kernels.softmax import (
    TokenScores,
    logit_gradient_torch,
    logit_gradient_triton,
    score_logits_torch,
    score_logits_triton,
)

CHUNK_ELEMENTS = 2**27


def chunk_rows(vocabulary: int) -> int:
    return max(1, CHUNK_ELEMENTS // vocabulary)


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Never rounds the result to the operands' dtype: bf16 would be off by 0.06 at a logit of 20."""
    with torch.autocast(a.device.type, enabled=False):
        if suits_tensor_cores(a.device, a.dtype):
            return torch.mm(a, b, out_dtype=torch.float32)
        return a.float() @ b.float()


def score_tokens(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> TokenScores:
    """hidden: [tokens, width]; head: [vocabulary, width]; targets: [tokens]."""
    return TokenScores(*_ChunkedScores.apply(hidden, head, targets, temperature))


def _kernels(device: torch.device) -> tuple[Callable[..., TokenScores], Callable[..., Tensor]]:
    if use_triton(device):
        return score_logits_triton, logit_gradient_triton
    return score_logits_torch, logit_gradient_torch


class _ChunkedScores(torch.autograd.Function):
    """Keeps no logits for the backward pass, which computes each chunk of them again if it must.

    Under a frozen head, a log-prob's slope in its hidden state is all that a loss without entropy needs. So
    the forward pass works that out while it has the logits.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        score, gradient = _kernels(hidden.device)
        cast, rows, chunks = head.to(hidden.dtype), chunk_rows(len(head)), []
        wants_slopes = ctx.needs_input_grad[0] and not ctx.needs_input_grad[1]
        slopes = torch.empty_like(hidden, dtype=torch.float32) if wants_slopes else None
        for start in range(0, len(hidden), rows):
            part = slice(start, start + rows)
            logits = matmul_fp32(hidden[part], cast.T)
            chunks.append(scores := score(logits, targets[part], temperature))
            if slopes is not None:
                upstream = torch.ones_like(scores.logprobs), None
                grad_logits = gradient(logits, targets[part], temperature, scores, *upstream, hidden.dtype)
                slopes[part] = matmul_fp32(grad_logits, cast)
        logprobs, entropy = map(torch.cat, zip(*chunks, strict=True))
        ctx.save_for_backward(hidden, head, targets, logprobs, entropy, slopes)
        ctx.temperature = temperature
        # An output that no loss uses then gets None, and its part of the backward pass is skipped.
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, head, targets, logprobs, entropy, slopes = ctx.saved_tensors
        grad = torch.zeros_like(logprobs) if grad is None else grad
        if slopes is not None and grad_entropy is None:
            return slopes * grad[:, None], None, None, None
        _, gradient = _kernels(hidden.device)
        head, rows = head.to(hidden.dtype), chunk_rows(len(head))
        grad_hidden = torch.empty_like(hidden)
        grad_head = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), rows):
            part = slice(start, start + rows)
            logits = matmul_fp32(hidden[part], head.T)
            scores = TokenScores(logprobs[part], entropy[part])
            upstream = grad[part], None if grad_entropy is None else grad_entropy[part]
            grad_logits = gradient(logits, targets[part], ctx.temperature, scores, *upstream, hidden.dtype)
            grad_hidden[part] = matmul_fp32(grad_logits, head)
            if grad_head is not None:
                grad_head += matmul_fp32(grad_logits.T, hidden[part])
        return grad_hidden, grad_head, None, None
