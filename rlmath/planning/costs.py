"""The time and the disk that a whole run takes."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from rlmath.model.memory import ADAM, WEIGHT, frozen_bytes
from rlmath.planning.budget import Budget, Shapes
from rlmath.planning.cards import Card
from rlmath.planning.timing import Pace, uneven_lengths
from rlmath.recipe.schema import Recipe
from rlmath.storage.hub import is_hub_id
from rlmath.train.inputs import RunInputs

# The median length, as a share of the limit. At 0.45, an eighth of the rollouts are cut off.
LENGTHS = {"short": 0.1, "typical": 0.45, "all at the limit": math.inf}


@dataclass(frozen=True)
class Times:
    lengths: str
    mean_tokens: float
    sampling_s: float
    update_s: float
    step_s: float
    run_s: float
    """The steps that are left, with their evals."""


def times(
    shapes: Shapes, budget: Budget, recipe: Recipe, inputs: RunInputs, card: Card, gpus: int, done: int
) -> list[Times]:
    spec, algorithm, results = recipe.rollout, recipe.algorithm, []
    prompt = sum(len(task.tokens) for task in inputs.tasks) / len(inputs.tasks)
    pace = Pace(shapes, card, prompt, recipe.learner.micro_batch_tokens)
    evals = math.ceil(recipe.steps / recipe.eval.every) - done // recipe.eval.every + (not done)
    for name, share in LENGTHS.items():
        cap, eval_cap = spec.max_new_tokens, recipe.eval_max_new_tokens
        lengths = uneven_lengths(share * cap, cap, math.ceil(spec.prompts / gpus), spec.samples)
        sampling = pace.sampling(lengths, budget.sequences, spec.max_lag)
        # The old policy, the reference and the critic each take a pass of their own.
        passes = (
            (algorithm.epochs * algorithm.minibatches > 1) + (algorithm.kl_coef > 0) + algorithm.has_critic
        )
        update = (
            algorithm.epochs * (1 + algorithm.has_critic) * pace.training(lengths, budget.share_recomputed)
        )
        update += passes * pace.forward(lengths)
        run = (recipe.steps - done) * (sampling + update)
        if count := math.ceil(sum(len(b.tasks) * b.samples for b in inputs.benchmarks) / gpus):
            run += evals * pace.sampling(
                uneven_lengths(share * eval_cap, eval_cap, count, 1), budget.sequences
            )
        if recipe.warm_start and inputs.warm_start_data:
            mean = np.mean([len(example.tokens) for example in inputs.warm_start_data])
            batch = np.full(recipe.warm_start.batch_size, mean)
            run += recipe.warm_start.steps * pace.training(batch, budget.share_recomputed)
        results.append(Times(name, float(lengths.mean()), sampling, update, sampling + update, run))
    return results


def disk_bytes(shapes: Shapes, recipe: Recipe) -> dict[str, float]:
    """At most, by part."""
    source, spec, kept = shapes.source, recipe.rollout, recipe.checkpoint
    checkpoint = shapes.trained * (WEIGHT + ADAM) * (1 + recipe.algorithm.has_critic)
    # A token in flight has its id, log-prob and version, and a byte for each of its experts.
    token = 12 + math.prod(getattr(shapes.network, "route_shape", (0,)))
    checkpoint += spec.max_lag * spec.prompts * spec.samples * spec.max_new_tokens * token
    is_download = source.weights is not None and is_hub_id(source.weights)
    saved = frozen_bytes(shapes.frozen or shapes.trained, shapes.routed, torch.bfloat16, source.saved_experts)
    return {
        "download": saved * is_download,
        # A new one is whole before the oldest goes.
        "checkpoints": checkpoint * (kept.keep + 1 + (kept.best is not None)),
        "models": shapes.trained * WEIGHT * (1 + (recipe.warm_start is not None)),
    }
