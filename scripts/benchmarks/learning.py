"""The learner alone: an update from eight rollouts of 4,096 tokens, with the shipped recipe's adapter."""

from collections.abc import Callable, Iterator
from statistics import median

import numpy as np
import torch
from accelerate import Accelerator

from benchmarks.profiles import by_kind, kernel_times
from benchmarks.setup import SHIPPED, Row, Setup, random_rollout, stopwatch
from rlmath.model.decoder import Decoder
from rlmath.model.memory import GIB
from rlmath.model.recomputation import activations_that_fit
from rlmath.train.learning.batching import Example
from rlmath.train.learning.learner import Learner
from rlmath.train.learning.objective import load_objective

ROLLOUTS, TOKENS = 8, 4096


def run(setup: Setup) -> Iterator[Row]:
    network = setup.load(setup.shipped_lora).network
    assert isinstance(network, Decoder)
    tokens = setup.size(TOKENS)
    for at_once in (8, 4, 2):
        update = make_update(network, [tokens] * ROLLOUTS, at_once * tokens)
        update()
        seconds = median(_seconds(update) for _ in range(3))
        kept = activations_that_fit(network, at_once * tokens)
        yield {
            "micro_batch_tokens": at_once * tokens,
            "tokens_per_s": ROLLOUTS * tokens / seconds,
            "update_ms": 1000 * seconds,
            "kept_feed_forwards": kept.feed_forwards,
            "kept_mixers": kept.mixers,
            "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        } | by_kind(kernel_times(update))


def make_update(network: Decoder, lengths: list[int], micro_batch_tokens: int) -> Callable[[], object]:
    spec = SHIPPED.learner.model_copy(update={"micro_batch_tokens": micro_batch_tokens})
    recipe = SHIPPED.model_copy(update={"learner": spec})
    accelerator = Accelerator(cpu=network.device.type == "cpu")
    learner = Learner(network, recipe, load_objective(recipe.algorithm), [], accelerator)
    random = np.random.default_rng(0)
    # With a prompt of one token, every token that passes through the model is learned from.
    examples = [
        Example(random_rollout(network, [0], length, random), 0, np.full(length, random.normal()), place)
        for place, length in enumerate(lengths)
    ]
    return lambda: learner.update(examples, step=1)


def _seconds(work: Callable[[], object]) -> float:
    with stopwatch() as elapsed:
        work()
        return elapsed()
