"""One real process of many under FSDP2, with PyTorch's fake process group for the others.

Nothing travels, so the times are those of computing. The others are taken to be this one's like.
"""

import gc
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.decoding import has_room, time_step
from benchmarks.setup import LORA, Row, Setup, stopwatch
from rlmath.model.batch import input_length
from rlmath.model.decoder import Decoder
from rlmath.model.loading.source import resolve_model
from rlmath.model.memory import GIB
from rlmath.model.policy import Policy, load_sharded_policy
from rlmath.recipe.reading import load_recipe
from rlmath.recipe.schema import LoraSpec, ModelSpec, Recipe
from rlmath.rollout.engine import DecodingEngine
from rlmath.rollout.interface import Group, Rollout, SamplingParams
from rlmath.rollout.sampler import Sampler
from rlmath.train.learning.batching import Example
from rlmath.train.learning.learner import Learner
from rlmath.train.learning.objective import load_objective

PER_MACHINE, LONGEST_PROMPT, MICRO_BATCHES, DECODED_TOKENS = 8, 140, 2, 16


def full_of_8(setup: Setup) -> Iterator[Row]:
    return _measure(setup, 8, None, rollouts_a_pass=4)


def full_of_16(setup: Setup) -> Iterator[Row]:
    return _measure(setup, 16, None, rollouts_a_pass=2)


def lora_of_8(setup: Setup) -> Iterator[Row]:
    return _measure(setup, 8, LORA, rollouts_a_pass=4)


def lora_of_2(setup: Setup) -> Iterator[Row]:
    return _measure(setup, 2, LORA, rollouts_a_pass=4)


def _measure(setup: Setup, processes: int, lora: LoraSpec | None, rollouts_a_pass: int) -> Iterator[Row]:
    limit = setup.size(8192)
    overrides = [f"rollout.max_new_tokens={limit}", f"data.max_prompt_tokens={LONGEST_PROMPT}"]
    overrides += [f"learner.micro_batch_tokens={rollouts_a_pass * (LONGEST_PROMPT + limit)}"]
    recipe = load_recipe("kimi-linear-48b-full", overrides)
    with _standing_in(processes):
        source = resolve_model(ModelSpec(config=setup.config, experts=setup.experts))
        policy = load_sharded_policy(source, lora, torch.bfloat16, setup.device)
        assert policy.sharding is not None
        if recipe.learner.activation_checkpointing:
            policy.checkpoint_activations()
        yield from _steps(setup, policy, recipe, processes, MICRO_BATCHES * rollouts_a_pass)
        # The optimizer is gone, which leaves room for batches that more machines would.
        gc.collect()
        network = policy.sharding.gather()
        assert isinstance(network, Decoder)
        for batch in map(setup.size, (32, 160, 384)):
            if has_room(network, batch, limit // 2):
                seconds = time_step(network, batch, limit // 2).seconds
                yield {"batch": batch, "context": limit // 2, "step_ms": 1000 * seconds}


def _steps(setup: Setup, policy: Policy, recipe: Recipe, processes: int, rollouts: int) -> Iterator[Row]:
    """Two steps as the loop takes them under lag, with the cache that it would have. The first compiles."""
    accelerator, spec = Accelerator(cpu=setup.device.type == "cpu"), recipe.rollout
    learner = Learner(
        policy.network, recipe, load_objective(recipe.algorithm), [], accelerator, policy.sharding
    )
    workload = setup.requests(setup.size((1 + spec.max_lag) * spec.prompts // processes), spec.samples)
    engine = Sampler(policy).open(SamplingParams(spec.max_new_tokens), workload, learner.reserve())
    assert isinstance(engine, DecodingEngine)
    with closing(engine):
        nearly_done = _nearly_done(setup, rollouts, spec.max_new_tokens)
        engine.submit([nearly_done, *map(Group, workload)])
        for step in (1, 2):
            for _ in range(DECODED_TOKENS):
                engine.step()
            while not nearly_done.is_finished:
                engine.step()
            in_flight, sampling = len(engine.scheduler.samples), _peak_gib(engine)
            engine.pause(learner.reserve().room_for(0))
            _peak_gib(engine)
            examples = [
                Example(rollout, 0, np.full(len(rollout.tokens), (-1.0) ** place), place)
                for place, rollout in enumerate(nearly_done.in_order())
            ]
            with stopwatch() as elapsed:
                metrics = learner.update(examples, step)
                seconds = elapsed()
            updating = _peak_gib(engine)
            engine.resume()
            yield {
                "step": step,
                "in_flight": in_flight,
                "longest": max(len(example.rollout.tokens) for example in examples),
                "micro_batch_tokens": recipe.learner.micro_batch_tokens,
                "update_s": seconds,
                "update_tokens_per_s": sum(input_length(example.rollout) for example in examples) / seconds,
                "grad_norm": metrics["grad_norm"],
                "sampling_gib": sampling,
                "updating_gib": updating,
                "peak_gib": max(sampling, updating),
            }


def _peak_gib(engine: DecodingEngine) -> float:
    """Since the last call. A cache that can be parked is not among torch's counts."""
    if not torch.cuda.is_available():
        return 0.0
    peak, runner = torch.cuda.max_memory_allocated(), engine.runner
    torch.cuda.reset_peak_memory_stats()
    return (
        peak + sum(part.nbytes for part in runner.cache.tensors if part not in runner.parking.parked)
    ) / GIB


def _nearly_done(setup: Setup, samples: int, limit: int) -> Group:
    """Rollouts of random tokens, which the engine prefills and takes to the limit."""
    (request,), vocabulary = setup.requests(1, samples), setup.config["vocab_size"]
    group, count = Group(request), limit - setup.size(DECODED_TOKENS)
    for index, tokens in enumerate(np.random.default_rng(1).integers(vocabulary, size=(samples, count))):
        logprobs, versions = np.full(count, -math.log(vocabulary)), np.zeros(count, np.int32)
        group.rollouts[index] = Rollout(request.prompt, tokens.tolist(), logprobs, None, versions, None)
    return group


@contextmanager
def _standing_in(processes: int) -> Iterator[None]:
    """The fake group need not write a collective's result, so these write all that is computed with."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=processes)
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        stack.enter_context(
            patch("rlmath.parallel.grid.processes_per_machine", lambda: min(processes, PER_MACHINE))
        )
        stack.enter_context(patch("rlmath.parallel.peers.all_gather", _gather_tokens))
        stack.enter_context(patch("rlmath.parallel.peers.reduce_scatter", _keep_own))
        # FSDP2's, under their names in torch 2.11 and in 2.13.
        for name in ("all_gather_into_tensor", "all_gather_single"):
            stack.enter_context(patch.object(dist, name, _repeat, create=True))
        for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
            stack.enter_context(patch.object(dist, name, _keep_own, create=True))
        stack.enter_context(patch("rlmath.model.copies.whole", _repeat_rows))
        yield


def _gather_tokens(result: Tensor, rows: Tensor, group: Any) -> None:
    """Each peer's states are these, turned by some channels, so that in decoding they choose other experts.

    The learner's routes are sent as they are. Each peer then loads this one's experts as its own tokens do.
    """
    count, width = rows.shape
    turn = width // group.size() if rows.dtype == torch.bfloat16 else 0
    twice = torch.cat([rows, rows], 1)
    result.view(-1, count, width).copy_(twice.as_strided((group.size(), count, width), (turn, 2 * width, 1)))


def _repeat(output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
    # The input is a part of the output.
    output_tensor.view(-1, len(input_tensor)).copy_(input_tensor.clone())


def _keep_own(output: Tensor, input: Tensor, **_: Any) -> None:
    output.copy_(input[: len(output)])


def _repeat_rows(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    return torch.cat([tensor.to_local()] * tensor.device_mesh.size())[: len(tensor)]
