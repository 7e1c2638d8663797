"""From logits to tokens, by inverting the distribution at random numbers that the host supplies."""

import numpy as np
from torch import Tensor

from rlmath.kernels.drawing import draw, pick
from rlmath.rollout.interface import Request, SamplingParams


def draw_uniforms(request: Request, index: int, tokens: int) -> np.ndarray:
    """The two random numbers that each token of one sample consumes."""
    return np.random.default_rng(np.random.SeedSequence(request.seed, spawn_key=(index,))).random((tokens, 2))


def sample_tokens(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Takes fp32 [rows, vocabulary] and float64 [rows, 2]. Returns tokens and log-probs, without a sync."""
    if params.is_plain:
        return draw(logits, uniforms, params.temperature)
    logprobs = (logits if params.temperature in (0, 1) else logits / params.temperature).log_softmax(-1)
    if params.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        best, ids = logprobs.topk(min(params.top_k or logits.shape[1], logits.shape[1]))
        weights = best.softmax(-1)
        if params.top_p < 1:
            weights = weights * (weights.cumsum(-1) - weights < params.top_p)
        tokens = ids.gather(1, pick(weights, uniforms))
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
