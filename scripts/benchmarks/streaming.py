"""The real loop on rollouts as long and uneven as real reasoning, with and without lag."""

import gc
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch

from benchmarks.setup import SHIPPED, Row, Setup, random_rollout
from benchmarks.shapes import SMALL_CARD_RECIPES
from benchmarks.steps import SAMPLES, Enough, run_loop
from rlmath.kernels.attention import LEAST_TOKENS_ALONE, planned_length
from rlmath.model.batch import Batch, Demonstration
from rlmath.model.decoder import Decoder
from rlmath.planning.timing import uneven_lengths
from rlmath.recipe.reading import load_recipe
from rlmath.recipe.schema import Recipe
from rlmath.rollout.interface import Group, Request, SamplingParams
from rlmath.rollout.sampler import Sampler

PROMPT_TOKENS = 130


@dataclass(frozen=True)
class Lengths:
    median: int
    cap: int
    least_age: float = 0
    """Of a rollout that is given a past, as a share of the cap."""

    def draw(self, request: Request) -> tuple[int, ...]:
        return tuple(uneven_lengths(self.median, self.cap, 1, request.samples, request.seed)[0].tolist())


SHORT, LONG = Lengths(920, 2048), Lengths(3700, 8192)


def short(setup: Setup) -> Iterator[Row]:
    yield measure(setup, SHORT, SHIPPED, skipped=1, measured=3)


def short_without_lag(setup: Setup) -> Iterator[Row]:
    yield measure(setup, SHORT, _shipped("rollout.max_lag=0"), skipped=0, measured=1)


def short_and_wide(setup: Setup) -> Iterator[Row]:
    """Packed experts leave room for larger batches. Decoding's then takes more lag to fill."""
    recipe = _shipped("rollout.max_lag=8", "rollout.max_batch=768", "learner.micro_batch_tokens=32768")
    yield measure(setup, SHORT, recipe, skipped=1, measured=3)


def long(setup: Setup) -> Iterator[Row]:
    yield measure(setup, LONG, SHIPPED, skipped=1, measured=1, seeded_steps=3)


def long_without_lag(setup: Setup) -> Iterator[Row]:
    yield measure(setup, LONG, _shipped("rollout.max_lag=0"), skipped=0, measured=1)


def long_on_a_small_card(setup: Setup) -> Iterator[Row]:
    recipe = load_recipe(SMALL_CARD_RECIPES[setup.shape])
    cap, in_flight = recipe.rollout.max_new_tokens, 1 + recipe.rollout.max_lag
    lengths = Lengths(LONG.median * cap // LONG.cap, cap)
    yield measure(setup, lengths, recipe, skipped=1, measured=1, seeded_steps=in_flight)


def fits_a_small_card(setup: Setup) -> Iterator[Row]:
    """Its rollouts all reach the cap, and start a few tokens short of it. Its speed means nothing."""
    recipe = load_recipe(SMALL_CARD_RECIPES[setup.shape], ["rollout.prompts=1"])
    lengths = Lengths(10**9, recipe.rollout.max_new_tokens, least_age=0.995)
    yield measure(setup, lengths, recipe, skipped=0, measured=2, seeded_steps=2 + recipe.rollout.max_lag)


def _shipped(*overrides: str) -> Recipe:
    return load_recipe("kimi-linear-48b-lora", overrides)


def measure(
    setup: Setup, lengths: Lengths, recipe: Recipe, skipped: int, measured: int, seeded_steps: int = 0
) -> Row:
    """The first `seeded_steps` steps' problems start as if they had been in flight for a while."""
    if setup.tiny:
        lengths = replace(lengths, median=setup.size(lengths.median), cap=2 * setup.size(lengths.cap))
    max_lag, step_began = recipe.rollout.max_lag, dict[int, float]()
    outline = setup.outline()

    def make_group(request: Request) -> Group:
        dealt_for = request.seed[2]
        step_began.setdefault(dealt_for - max_lag, time.perf_counter())
        # The run is cut off, since its last steps would drain the engine.
        if dealt_for > skipped + measured + max_lag:
            raise Enough
        group = Group(replace(request, limits=lengths.draw(request)))
        if dealt_for <= seeded_steps:
            _give_a_past(group, lengths, outline)
        return group

    rollout = recipe.rollout.model_dump(include={"max_lag", "max_batch"})
    rollout |= {"prompts": setup.size(recipe.rollout.prompts), "max_new_tokens": lengths.cap}
    learner = setup.shipped_lora, recipe.learner.micro_batch_tokens
    _warm_up(setup, lengths.cap + 2 * PROMPT_TOKENS)
    # As in a real run, the eval of step 0 parks the whole cache, and so pins the host's memory once for all.
    rows = run_loop(setup, rollout, 1000, make_group, PROMPT_TOKENS, *learner, skipped > 0)[skipped:]
    seconds = step_began[skipped + measured + 1] - step_began[skipped + 1]
    sampling, updating = (sum(row[f"time/{phase}"] for row in rows) for phase in ("sample", "update"))
    sampled = sum(row["tokens_per_second"] * row["time/sample"] for row in rows)
    learned = sum(row["length/mean"] for row in rows) * rollout["prompts"] * SAMPLES
    return {
        "max_lag": max_lag,
        "micro_batch_tokens": recipe.learner.micro_batch_tokens,
        "sampled_tokens_per_s": sampled / sampling,
        "update_tokens_per_s": learned / updating,
        # A run samples each token once and learns from it once, although a few steps need not do as many.
        "loop_tokens_per_s": 1 / ((seconds - updating) / sampled + updating / learned),
        "step_s": seconds / measured,
        "sampled_tokens": sampled,
        "learned_tokens": learned,
        "decode_batch": fmean(row["decode_batch"] for row in rows if "decode_batch" in row),
        "lag_mean": fmean(row["lag/mean"] for row in rows),
        "lag_max": max(row["lag/max"] for row in rows),
    }


def _warm_up(setup: Setup, longest: int) -> None:
    """On four layers, makes what a run makes once: Triton's kernels, and cuDNN's plan for each length."""
    few = {"num_hidden_layers": min(4, setup.config.get("num_hidden_layers", 4))}
    few |= {key: kinds[:4] for key, kinds in setup.config.items() if key == "layer_types"}
    policy, count = setup.load(setup.shipped_lora, **few), setup.size(64)
    requests = [replace(r, limits=(1 + r.seed[0],) * SAMPLES) for r in setup.requests(count, SAMPLES)]
    Sampler(policy).sample(requests, SamplingParams(count))
    policy.checkpoint_activations()
    for length in [] if setup.tiny else {planned_length(length) for length in range(1, longest)}:
        batch = Batch.pack(
            [Demonstration([0], [0] * n) for n in (length, 2 * LEAST_TOKENS_ALONE)], setup.device
        )
        policy.network(batch).logprobs.sum().backward()
        with torch.no_grad():
            policy.network(batch)
    del policy
    gc.collect()


def _give_a_past(group: Group, lengths: Lengths, network: Decoder) -> None:
    """Random tokens, up to one age for the whole group, which the engine prefills and goes on from."""
    request, random = group.request, np.random.default_rng((*group.request.seed, 1))
    age = int(random.integers(int(lengths.least_age * lengths.cap), lengths.cap))
    for index in range(request.samples):
        if count := min(age, request.limit(index, lengths.cap) - 1):
            group.rollouts[index] = random_rollout(network, request.prompt, count, random)
