"""From logits to tokens, by inverting the distribution at random numbers that the host supplies."""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from rlmath.rollout.interface import Request, SamplingParams


def draw_uniforms(request: Request, index: int, tokens: int) -> np.ndarray:
    """The two random numbers that each token of one sample consumes."""
    return np.random.default_rng(np.random.SeedSequence(request.seed, spawn_key=(index,))).random((tokens, 2))


def sample_tokens(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Takes fp32 [rows, vocabulary] and float64 [rows, 2]. Returns tokens and log-probs, without a sync."""
    logprobs = (logits if params.temperature in (0, 1) else logits / params.temperature).log_softmax(-1)
    if params.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    elif params.top_k is None and params.top_p == 1:
        tokens = _pick(logprobs.exp(), uniforms)
    else:
        best, ids = logprobs.topk(min(params.top_k or logits.shape[1], logits.shape[1]))
        weights = best.softmax(-1)
        if params.top_p < 1:
            weights = weights * (weights.cumsum(-1) - weights < params.top_p)
        tokens = ids.gather(1, _pick(weights, uniforms))
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Picks a block and then an entry in it: one running sum over a whole vocabulary would be slow."""
    size = weights.shape[1]
    width = 1 << math.isqrt(size).bit_length()
    blocks = (F.pad(weights, (0, -size % width)) if size % width else weights).unflatten(1, (-1, width))
    block = _invert(blocks.sum(-1), uniforms[:, :1])
    entry = _invert(blocks.gather(1, block[..., None].expand(-1, 1, width))[:, 0], uniforms[:, 1:])
    return block * width + entry


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    running = weights.double().cumsum(-1)
    return (running[:, :-1] <= uniform * running[:, -1:]).sum(-1, keepdim=True)
