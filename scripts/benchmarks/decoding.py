"""One decoding step of the whole model, through the engine's runner, with a cache of random contents."""

import gc
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.profiles import by_kind, kernel_times
from benchmarks.setup import Row, Setup, copy_bandwidth, stopwatch
from rlmath.kernels.kda_recurrence import JOURNAL_LENGTH
from rlmath.kernels.routing import route
from rlmath.model.cache import PAGE_SIZE, bytes_per_sequence, bytes_per_token
from rlmath.model.copies import CastView
from rlmath.model.decoder import Decoder
from rlmath.model.experts import routed_experts
from rlmath.model.layers.moe import SigmoidMoE
from rlmath.model.memory import free_memory
from rlmath.model.policy import Policy
from rlmath.rollout.capacity import Capacity
from rlmath.rollout.interface import SamplingParams
from rlmath.rollout.runner import Decoding, Runner, StepInput

STEPS = 2 * JOURNAL_LENGTH


def against_the_floor(setup: Setup) -> Iterator[Row]:
    bandwidth, network = copy_bandwidth(setup), engine_view(setup.load())
    large = [(batch, 1024) for batch in (256, 384, 512, 1024)]
    for routing, sizes in (
        ("even", [(256, 512), (128, 8192), (16, 512), (1, 512), *large]),
        ("skewed", large),
    ):
        if routing == "skewed":
            # Only these routers have a bias to skew them with.
            if not any(isinstance(module, SigmoidMoE) for module in network.modules()):
                return
            skew_routers(network)
        for batch, context in ((setup.size(batch), setup.size(context)) for batch, context in sizes):
            if has_room(network, batch, context):
                yield compare_with_floor(network, batch, context, bandwidth) | {"routing": routing}
            else:
                print(f"There is no room for a batch of {batch} at context {context}.")


@torch.no_grad()
def skew_routers(network: Decoder) -> None:
    """Biases each router so that, on random inputs, a tenth of the experts is chosen half the time."""
    for layer in (module for module in network.modules() if isinstance(module, SigmoidMoE)):
        weight, bias = layer.gate.weight.float(), layer.gate.e_score_correction_bias
        logits = torch.randn(4096, weight.shape[1], device=weight.device) @ weight.T
        favoured, low, high = _a_tenth(len(weight)), 0.0, 1.0
        for _ in range(12):
            bias[:favoured] = middle = (low + high) / 2
            share = (route(logits, bias, layer.rule)[0] < favoured).float().mean()
            low, high = (middle, high) if share < 0.5 else (low, middle)


def _a_tenth(experts: int) -> int:
    return max(1, round(experts / 10))


def has_room(network: Decoder, batch: int, context: int) -> bool:
    gc.collect()
    needed = bytes_per_sequence(network.memories) + context * bytes_per_token(network.memories)
    return batch * needed < 0.85 * free_memory(network.device)


def compare_with_floor(network: Decoder, batch: int, context: int, bandwidth: float) -> Row:
    """The floor reads each weight and latent that the step uses, and reads and writes each KDA state."""
    seconds, experts_used, busiest_share, profile = time_step(network, batch, context)
    layers = routed_experts(network).values()
    routed = sum(p.nbytes for experts in layers for p in experts.parameters())
    embeddings = network.model.embed_tokens.weight
    others = sum(p.nbytes for p in network.parameters()) - routed
    others -= 0 if embeddings is network.lm_head.weight else embeddings.nbytes
    routed += sum(scales.nbytes for experts in layers for scales in experts.buffers())
    states = sum(
        part.nbytes for memory in network.memories for part in memory.per_sequence if part.name == "state"
    )
    moved = (
        routed * experts_used + others + batch * (2 * states + context * bytes_per_token(network.memories))
    )
    return {
        "batch": batch,
        "context": context,
        "step_ms": 1000 * seconds,
        "floor_ms": 1000 * moved / bandwidth,
        "share_of_floor": moved / bandwidth / seconds,
        "experts_used": experts_used,
        "share_of_busiest_tenth": busiest_share,
        "copy_tb_per_s": bandwidth / 1e12,
    } | profile


def against_context(setup: Setup) -> Iterator[Row]:
    layers = setup.config["layer_types"]
    for name, kinds in (("hybrid", layers), ("all MLA", ["full_attention"] * len(layers))):
        network = engine_view(setup.load(lora=None, layer_types=kinds))
        for batch in (1, setup.size(32)):
            for context in (64,) if setup.tiny else (2**power for power in range(10, 21, 2)):
                if has_room(network, batch, context):
                    milliseconds = 1000 * time_step(network, batch, context).seconds
                    yield {"model": name, "batch": batch, "context": context, "step_ms": milliseconds}
        del network
        gc.collect()
        free_memory(setup.device)


def engine_view(policy: Policy) -> Decoder:
    assert isinstance(policy.network, Decoder)
    return CastView(policy.network).network


class Timing(NamedTuple):
    seconds: float
    experts_used: float
    share_of_busiest_tenth: float
    profile: Row


@torch.no_grad()
def time_step(network: Decoder, batch: int, context: int) -> Timing:
    """No page is shared."""
    pages = (context + 3 * STEPS) // PAGE_SIZE + 1
    table = np.zeros((1 + batch, pages), np.int32)
    table[1:] = 1 + np.arange(batch * pages).reshape(batch, pages)
    capacity = Capacity(running=batch, waiting=0, pages=batch * pages)
    runner = Runner(Decoding(network), capacity, table, SamplingParams(3 * STEPS))
    for part in runner.cache.tensors:
        part.normal_(std=0.1) if part.is_floating_point() else part.zero_()
    runner.next_tokens.random_(network.config.vocab_size)
    slots, random = 1 + np.arange(batch), np.random.default_rng(0)

    def decode(ages: range) -> list[np.ndarray]:
        by_row = [np.full(batch, age) for age in ages]
        reads = [
            runner.step(StepInput(slots, context + age, age, random.random((batch, 2)))) for age in by_row
        ]
        return [read().experts for read in reads]

    decode(range(STEPS))
    with stopwatch() as elapsed:
        routes = decode(range(STEPS, 2 * STEPS))
        seconds = elapsed() / STEPS
    profile = by_kind(kernel_times(lambda: decode(range(2 * STEPS, 3 * STEPS))), STEPS)
    if not routed_experts(network):
        return Timing(seconds, 0.0, 0.0, profile)
    count = network.config.num_experts
    layers = (layer.ravel() for experts in routes for layer in experts.swapaxes(0, 1))
    loads = np.sort([np.bincount(layer, minlength=count) for layer in layers])
    busiest = loads[:, -_a_tenth(count) :].sum() / loads.sum()
    return Timing(seconds, float((loads > 0).mean()), float(busiest), profile)
