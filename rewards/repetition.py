"""A penalty for completions that go round in circles."""

from collections.abc import Callable
from functools import partial
from typing import Any


def repetition_penalty(ngram_size: int = 16) -> Callable[..., list[float]]:
    """Makes a reward from 0 to -1: minus the share of token n-grams that repeat an earlier one.

    The default is long because sound mathematics repeats short phrases all the time.
    """
    if not isinstance(ngram_size, int) or ngram_size < 1:
        raise ValueError("ngram_size must be a positive integer")
    return partial(repetition, ngram_size)


def repetition(ngram_size: int, /, completion_ids: list[list[int]], **_: Any) -> list[float]:
    rewards = []
    for ids in completion_ids:
        ngrams = [tuple(ids[start : start + ngram_size]) for start in range(len(ids) - ngram_size + 1)]
        rewards.append(len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0)
    return rewards
