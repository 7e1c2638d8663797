"""Checks a sharded model against a whole copy on each process, and times both. See docs/scaling.md.

accelerate launch --config_file recipes/accelerate/fsdp2.yaml scripts/check_sharding.py
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object
from torch import Tensor, nn

from benchmarks.setup import stopwatch
from benchmarks.shapes import TINY
from rlmath.model.batch import Batch
from rlmath.model.loading.source import resolve_model
from rlmath.model.memory import prefer_growing_segments
from rlmath.model.policy import load_policy, load_sharded_policy, resolve_dtype
from rlmath.parallel.processes import join_processes
from rlmath.parallel.tensors import local
from rlmath.recipe.schema import ModelSpec, OptimizerSpec
from rlmath.rollout.interface import Request, SamplingParams
from rlmath.rollout.sampler import Sampler
from rlmath.train.learning.trainee import Trainee

T = TypeVar("T")
# Kimi Linear's heads and 256 experts, in 4 narrower layers: a third of a billion parameters.
SMALL = {
    "vocab_size": 16384,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
# Of a log-prob on average, and of a gradient relative to its length.
TOLERANCES = {torch.bfloat16: (0.02, 0.05), torch.float32: (1e-5, 1e-4)}


def compare(config: dict[str, Any], dtype: torch.dtype, prompts: int, new_tokens: int) -> bool:
    """Every process calls it, and the first prints. Returns whether the two agree."""
    state, source = PartialState(), resolve_model(ModelSpec(config=config))
    device, random = state.device, np.random.default_rng(state.process_index)
    whole, sharded = (load(source, None, dtype, device) for load in (load_policy, load_sharded_policy))
    # Shares of different sizes, so that some processes pad their steps for the others.
    lengths = random.integers(2, 100, max(1, prompts - state.process_index % 3))
    requests = [
        Request(random.integers(config["vocab_size"], size=length).tolist(), 8, (state.process_index, index))
        for index, length in enumerate(lengths)
    ]

    params = SamplingParams(new_tokens)
    theirs, whole_sampling = _second_run(partial(Sampler(whole).sample, requests, params))
    ours, sharded_sampling = _second_run(partial(Sampler(sharded).sample, requests, params))
    rollouts = [rollout for group in ours for rollout in group]
    batch = Batch.pack(rollouts, device)
    signs = torch.tensor(random.normal(size=len(batch.targets)), device=device).float()
    scored: dict[nn.Module, Tensor] = {}

    def loss(network: nn.Module) -> Tensor:
        logprobs = network(batch).logprobs
        scored[network] = logprobs.detach().cpu()
        return (signs * logprobs).mean()

    def learn_whole() -> None:
        whole.network.zero_grad()
        loss(whole.network).backward()
        for parameter in whole.network.parameters():
            dist.all_reduce(parameter.grad)

    def learn_sharded() -> None:
        trainee.discard()
        trainee.accumulate([loss])

    trainee = Trainee(sharded.network, OptimizerSpec(), Accelerator(cpu=device.type == "cpu"))
    whole_learning, sharded_learning = _second_run(learn_whole)[1], _second_run(learn_sharded)[1]

    sampled = torch.from_numpy(np.concatenate([rollout.logprobs for rollout in rollouts]))
    of_logprobs, of_gradients = TOLERANCES[dtype]
    errors = {
        "The sampler's log-probs": ((sampled - scored[whole.network]).abs().mean(), of_logprobs),
        "The learner's log-probs": (
            (scored[sharded.network] - scored[whole.network]).abs().mean(),
            of_logprobs,
        ),
        "The experts' gradient": (_gradient_error(trainee, whole.network, of_experts=True), of_gradients),
        "The rest of the gradient": (_gradient_error(trainee, whole.network, of_experts=False), of_gradients),
        "The weights of a save": (_saving_error(trainee, whole.network), 0),
    }
    assert sharded.sharding is not None
    layout = f"with the experts shared out among {sharded.sharding.grid.peers.size}"
    state.print(f"{state.num_processes} processes on {device.type}, in {dtype}, {layout}. The errors:")
    agree = True
    for name, (error, tolerance) in errors.items():
        worst = np.max(gather_object([error.item()]))
        agree &= bool(worst <= tolerance)
        state.print(f"  {name:<26}{worst:>10.2g}   (at most {tolerance:g})")

    def speed(tokens: int, seconds: float) -> str:
        return f"{sum(gather_object([tokens])) / max(gather_object([seconds])):>10,.0f}"

    tokens = (
        sum(len(rollout.tokens) for group in theirs for rollout in group),
        len(sampled),
        len(batch.inputs),
    )
    state.print(f"{'Tokens a second, in all':<28}{'sharded':>10}{'whole':>10}")
    state.print(f"  {'Sampling':<26}{speed(tokens[1], sharded_sampling)}{speed(tokens[0], whole_sampling)}")
    state.print(f"  {'Learning':<26}{speed(tokens[2], sharded_learning)}{speed(tokens[2], whole_learning)}")
    state.print("They agree." if agree else "They DO NOT agree.")
    return agree


def _second_run(work: Callable[[], T]) -> tuple[T, float]:
    """Its result and its seconds. The first compiles."""
    work()
    PartialState().wait_for_everyone()
    with stopwatch() as elapsed:
        return work(), elapsed()


def _gradient_error(trainee: Trainee, whole: nn.Module, of_experts: bool) -> Tensor:
    """Each process compares the rows that it holds."""
    ours, theirs = [], []
    for name, share in trainee.shares.items():
        gradient, expected = trainee.parameters[name].grad, whole.get_parameter(name).grad
        if (".experts." in name) == of_experts:
            assert gradient is not None and expected is not None
            ours.append(local(gradient).flatten())
            theirs.append(share.part_of(expected).flatten())
    squares = torch.stack(
        [(torch.cat(ours) - torch.cat(theirs)).square().sum(), torch.cat(theirs).square().sum()]
    )
    dist.all_reduce(squares)
    return (squares[0] / squares[1]).sqrt()


def _saving_error(trainee: Trainee, whole: nn.Module) -> Tensor:
    """The processes take turns to collect a weight, as they do for a checkpoint."""
    errors = [
        (collected - whole.get_parameter(name)).abs().max().item()
        for turn, (name, share) in enumerate(trainee.shares.items())
        if (collected := share.gather_on(turn % dist.get_world_size())) is not None
    ]
    return torch.tensor([0.0, *errors]).max()


def main() -> None:
    prefer_growing_segments()
    with join_processes() as state:
        if not dist.is_initialized():
            sys.exit(f"Start it with the launcher:\n{__doc__.splitlines()[-1]}")
        sizes = (SMALL, 8, 256) if state.device.type == "cuda" else (TINY["kimi-linear-48b"], 2, 8)
        agree = compare(sizes[0], resolve_dtype("auto", state.device), *sizes[1:])
    sys.exit(not agree)


if __name__ == "__main__":
    main()
