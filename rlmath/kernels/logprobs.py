"""Log-probs of given tokens, in fp32, a few rows of logits at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**27


class TokenScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    """Of the whole distribution at each position; for logging, so it has no gradient."""


def chunk_rows(vocabulary: int) -> int:
    return max(1, CHUNK_ELEMENTS // vocabulary)


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Never rounds the result to the operands' dtype: bf16 would be off by 0.06 at a logit of 20."""
    with torch.autocast(a.device.type, enabled=False):
        if a.is_cuda and a.dtype != torch.float32:
            return torch.mm(a, b, out_dtype=torch.float32)
        return a.float() @ b.float()


def score_logits(logits: Tensor, targets: Tensor, temperature: float) -> TokenScores:
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    entropy = torch.special.entr(logprobs.detach().exp()).sum(-1)
    return TokenScores(logprobs.gather(1, targets[:, None])[:, 0], entropy)


def score_tokens(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> TokenScores:
    """hidden: [tokens, width]; head: [vocabulary, width]; targets: [tokens]."""
    return TokenScores(*_ChunkedScores.apply(hidden, head, targets, temperature))


class _ChunkedScores(torch.autograd.Function):
    """Keeps no logits for the backward pass, which computes each chunk of them again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, head, targets)
        ctx.temperature = temperature
        head, rows = head.to(hidden.dtype), chunk_rows(len(head))
        chunks = [
            score_logits(matmul_fp32(part, head.T), wanted, temperature)
            for part, wanted in zip(hidden.split(rows), targets.split(rows), strict=True)
        ]
        logprobs, entropy = map(torch.cat, zip(*chunks, strict=True))
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, head, targets = ctx.saved_tensors
        head, rows = head.to(hidden.dtype), chunk_rows(len(head))
        grad_hidden = torch.empty_like(hidden)
        grad_head = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), rows):
            part = slice(start, start + rows)
            scale = grad[part, None] / ctx.temperature
            grad_logits = matmul_fp32(hidden[part], head.T).div_(ctx.temperature).softmax(-1).mul_(-scale)
            grad_logits = grad_logits.scatter_add_(1, targets[part, None], scale).to(hidden.dtype)
            grad_hidden[part] = matmul_fp32(grad_logits, head)
            if grad_head is not None:
                grad_head += matmul_fp32(grad_logits.T, hidden[part])
        return grad_hidden, grad_head, None, None
