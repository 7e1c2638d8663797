"""A step's examples, and how they are split into mini-batches and micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from rlmath.algorithms.losses import token_weights
from rlmath.algorithms.presets import Average
from rlmath.kernels.transfer import send
from rlmath.model.batch import Batch, input_length
from rlmath.model.network import Network, PaddedNetwork
from rlmath.recipe.schema import Recipe
from rlmath.recipe.seeds import Stream
from rlmath.rollout.interface import Rollout
from rlmath.train.learning.trainee import fillers


@dataclass
class Example:
    """A rollout, and what is known of each of its tokens."""

    rollout: Rollout
    reward: float
    advantages: np.ndarray
    place: int
    """Among the step's rollouts on all processes, group after group."""
    counts: bool = True
    """False leaves it out of the loss and out of the loss's normalisation."""
    is_idle: bool = False
    """True spares it the forward and backward passes, since it can give no gradient."""
    old_logprobs: np.ndarray | None = None
    reference_logprobs: np.ndarray | None = None
    old_values: np.ndarray | None = None
    returns: np.ndarray | None = None


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    device: torch.device

    def pack(self) -> Batch:
        return Batch.pack([example.rollout for example in self.examples], self.device)

    @property
    def lengths(self) -> Tensor:
        return send([len(example.rollout.tokens) for example in self.examples], self.device)

    def join(self, field: Callable[[Example], np.ndarray | None]) -> Tensor:
        """One per-token field of all the examples, end to end."""
        parts = [part for example in self.examples if (part := field(example)) is not None]
        return send(np.concatenate(parts), self.device).float()


class Batcher:
    def __init__(self, network: Network, recipe: Recipe) -> None:
        self.recipe, self.device, self.pads = recipe, network.device, isinstance(network, PaddedNetwork)

    def minibatches(self, examples: Sequence[Example], epochs: int, step: int) -> Iterator[list[Example]]:
        """Deals out group after group: processes get even shares, and their number changes nothing."""
        groups, size, count = (
            self.recipe.rollout.prompts,
            self.recipe.rollout.samples,
            self.recipe.algorithm.minibatches,
        )
        shuffler = np.random.default_rng((self.recipe.seed, Stream.MINIBATCHES, step))
        for _ in range(epochs):
            deck = shuffler.permutation(np.arange(groups * size).reshape(groups, size))
            hands = shuffler.permuted(deck, axis=1).ravel() % count
            for hand in range(count):
                yield [example for example in examples if hands[example.place] == hand]

    def micro_batches(self, examples: Sequence[Example]) -> list[MicroBatch]:
        examples = [example for example in examples if not example.is_idle]
        lengths = [input_length(example.rollout) for example in examples]
        splits = split_by_tokens(lengths, self.recipe.learner.micro_batch_tokens, self.pads)
        return [MicroBatch([examples[index] for index in split], self.device) for split in splits]

    def weighted(self, minibatch: Sequence[Example], average: Average) -> list[tuple[MicroBatch, Tensor]]:
        """Micro-batches with each token's weight in the mean over the mini-batch, on all processes."""
        counted = gather_object([len(example.rollout.tokens) for example in minibatch if example.counts])
        totals = max(1, len(counted)), max(1, sum(counted)), self.recipe.rollout.max_new_tokens
        pairs = []
        for micro in self.micro_batches(minibatch):
            counts = send([example.counts for example in micro.examples], self.device)
            weights = token_weights(micro.lengths, average, *totals) * counts
            pairs.append((micro, weights.repeat_interleave(micro.lengths)))
        return pairs

    @torch.no_grad()
    def per_token(
        self, examples: Sequence[Example], module: nn.Module, compute: Callable[[Batch], Tensor]
    ) -> list[tuple[Example, np.ndarray]]:
        """`compute` runs `module`. Idle examples are left out."""
        results: list[tuple[Example, np.ndarray]] = []
        micro_batches = self.micro_batches(examples)
        for batch in fillers(module, len(micro_batches)):
            compute(batch)
        for micro in micro_batches:
            parts = compute(micro.pack()).cpu().split(micro.lengths.tolist())
            results += zip(micro.examples, (part.numpy() for part in parts), strict=True)
        return results


def split_by_tokens(lengths: Sequence[int], budget: int, padded: bool) -> list[list[int]]:
    """Groups indices, like lengths together. A sequence longer than the budget goes alone.

    With `padded`, each sequence costs as much as the longest one beside it.
    """
    batches: list[list[int]] = []
    room = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        cost = lengths[batches[-1][0]] if padded and batches else lengths[index]
        if cost > room:
            batches.append([])
            room, cost = budget, lengths[index]
        batches[-1].append(index)
        room -= cost
    return batches
