"""How long sampling and learning take: from the bytes that each moves, and its arithmetic.

The constants are fitted to the benchmarks on an H200 and an H100: of the 48B shape, and one of Qwen3-4B's.
"""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from rlmath.model.cache import bytes_per_sequence, bytes_per_token
from rlmath.model.decoder import Decoder
from rlmath.planning.budget import Shapes
from rlmath.planning.cards import CARDS, Card

SHARE_OF_BANDWIDTH = 0.89
LAUNCH_SECONDS_A_LAYER = 90e-6
# A pass on an H200 reaches this share of its arithmetic. Of that time, the second share is bound by memory.
SHARE_OF_ARITHMETIC, SHARE_BOUND_BY_MEMORY = 0.325, 0.25
# With no routed experts to gather tokens for, nearly all of a pass is large products.
DENSE_SHARE_OF_ARITHMETIC = 0.5
# Deviations of the log of a length, fitted to Qwen3-8B's answers to 90 contest problems.
BETWEEN_PROBLEMS, WITHIN_A_PROBLEM = 0.6, 0.3
_POINTS_IN_TIME = 100


def uneven_lengths(
    median: float, cap: int, groups: int, samples: int, seed: Sequence[int] = (0,)
) -> np.ndarray:
    """[groups, samples]: spread as real reasoning is."""
    random = np.random.default_rng(seed)
    logs = BETWEEN_PROBLEMS * random.normal(size=(groups, 1)) + WITHIN_A_PROBLEM * random.normal(
        size=(groups, samples)
    )
    return (median * np.exp(logs)).round().clip(1, cap).astype(int)


class Pace:
    """Of one GPU. Lengths are of completions, each after a prompt of `prompt` tokens."""

    def __init__(self, shapes: Shapes, card: Card, prompt: float, micro_batch_tokens: int) -> None:
        network = shapes.network
        assert isinstance(network, Decoder)
        self.prompt, self.layers, self.trains_all = prompt, len(network.model.layers), not shapes.frozen
        gates = [layer.mlp.gate for layer in network.model.layers if layer.is_sparse]
        self.peers = shapes.peers
        self.active = gates[0].top_k / len(gates[0].weight) if gates else 0.0
        embeddings = network.model.embed_tokens.weight
        only_looked_up = 0 if embeddings is network.lm_head.weight else embeddings.numel()
        dense = shapes.frozen + shapes.trained - shapes.routed - only_looked_up

        self.bandwidth = SHARE_OF_BANDWIDTH * card.terabytes_per_second * 1e12
        self.dense_bytes = dense * network.dtype.itemsize
        self.routed_bytes = shapes.routed * shapes.source.experts.bytes_per_weight(network.dtype)
        # Each pass reads packed experts, and writes them out wide.
        widened = self.routed_bytes + shapes.routed * network.dtype.itemsize
        self.widening_seconds = shapes.source.experts.is_packed * widened / self.peers / self.bandwidth
        self.micro_batch_tokens, self.peak_flops = micro_batch_tokens, card.teraflops * 1e12
        self.sequence_bytes = bytes_per_sequence(network.memories)
        self.token_bytes = bytes_per_token(network.memories)

        fitted = CARDS["h200"]
        slower = (1 - SHARE_BOUND_BY_MEMORY) * fitted.teraflops / card.teraflops
        slower += SHARE_BOUND_BY_MEMORY * fitted.terabytes_per_second / card.terabytes_per_second
        share = SHARE_OF_ARITHMETIC if gates else DENSE_SHARE_OF_ARITHMETIC
        self.flops = share * fitted.teraflops * 1e12 / slower
        self.token_flops = 2 * (dense + self.active * shapes.routed)
        mixers = [layer.mixer for layer in network.model.layers]
        self.pair_flops = sum(
            4 * mixer.activations.widest for mixer in mixers if mixer.memory(network.dtype).per_token
        )

    def decoding_step(self, batch: float, context: float) -> float:
        """It reads each of its experts that any peer's token chose, and each sequence's state and tokens."""
        experts = self.routed_bytes / self.peers * (1 - (1 - self.active) ** (batch * self.peers))
        # A state is read in every step, and written in only some.
        caches = batch * (1.5 * self.sequence_bytes + context * self.token_bytes)
        reading = (self.dense_bytes + experts + caches) / self.bandwidth
        return self.layers * LAUNCH_SECONDS_A_LAYER + reading + batch * self.token_flops / self.peak_flops

    def sampling(self, lengths: np.ndarray, slots: int, max_lag: int = 0) -> float:
        """Takes the lengths of one batch, as [groups, samples]."""
        prefill, lengths = self.forward(np.zeros(len(lengths))), lengths.ravel()
        if max_lag:
            # Each step's longest rollout has 1 + max_lag steps in which to finish.
            steps = max(lengths.sum() / slots, lengths.max() / (1 + max_lag))
            context = self.prompt + (lengths @ lengths) / (2 * lengths.sum())
            return prefill + steps * self.decoding_step(lengths.sum() / steps, context)
        free_from, starts = [0] * slots, np.empty_like(lengths)
        for index, length in enumerate(lengths):
            starts[index] = heapq.heapreplace(free_from, free_from[0] + length)
        steps, seconds = max(free_from), 0.0
        for now in (np.arange(_POINTS_IN_TIME) + 0.5) * steps / _POINTS_IN_TIME:
            ages = (now - starts)[(starts <= now) & (now < starts + lengths)]
            seconds += self.decoding_step(len(ages), self.prompt + ages.mean())
        return prefill + seconds * steps / _POINTS_IN_TIME

    def forward(self, lengths: np.ndarray) -> float:
        tokens = lengths.ravel() + self.prompt
        arithmetic = float(self.token_flops * tokens.sum() + self.pair_flops * (tokens @ tokens) / 2)
        passes = min(len(tokens), math.ceil(tokens.sum() / self.micro_batch_tokens))
        return arithmetic / self.flops + passes * self.widening_seconds

    def training(self, lengths: np.ndarray, share_recomputed: float) -> float:
        """A backward pass costs as much as a forward pass, and as much again if all weights get gradients."""
        return (2 + self.trains_all + share_recomputed) * self.forward(lengths)
