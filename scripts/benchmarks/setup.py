"""What the parts share: the model's shape, prompts for it, and clocks."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.shapes import SHAPES, TINY
from rlmath.model.decoder import Decoder
from rlmath.model.loading.source import resolve_model
from rlmath.model.memory import GIB
from rlmath.model.policy import Policy, checked_skeleton, load_policy, make_network
from rlmath.recipe.reading import load_recipe
from rlmath.recipe.schema import LoraSpec, ModelSpec
from rlmath.rollout.interface import Request, Rollout

Row = dict[str, Any]
LORA = LoraSpec(rank=16)
SHIPPED = load_recipe("kimi-linear-48b-lora")


@dataclass(frozen=True)
class Setup:
    tiny: bool = False
    """A dry run, which also works on a CPU. Its figures mean nothing."""
    experts: str = "bf16"
    shape: str = "kimi-linear-48b"

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def config(self) -> dict[str, Any]:
        return (TINY if self.tiny else SHAPES)[self.shape]

    @property
    def shipped_lora(self) -> LoraSpec | None:
        """Other shapes have other names for their layers, and get the default targets."""
        return SHIPPED.model.lora if self.shape == "kimi-linear-48b" else LORA

    def size(self, full: int) -> int:
        return min(full, full.bit_length() // 2) if self.tiny and full > 1 else full

    def load(self, lora: LoraSpec | None = LORA, **changes: Any) -> Policy:
        source = resolve_model(ModelSpec(config=self.config | changes, experts=self.experts))
        return load_policy(source, lora, torch.bfloat16, self.device, train=bool(lora))

    def outline(self) -> Decoder:
        """The network with no weights in it."""
        network = make_network(
            checked_skeleton(resolve_model(ModelSpec(config=self.config)), None), torch.bfloat16
        )
        assert isinstance(network, Decoder)
        return network

    def prompt_lengths(self, count: int) -> list[int]:
        """About those of grade-school problems in a chat template."""
        return np.random.default_rng(0).integers(60, 140, count).tolist()

    def requests(self, prompts: int, samples: int) -> list[Request]:
        random = np.random.default_rng(0)
        return [
            Request(random.integers(self.config["vocab_size"], size=length).tolist(), samples, (index,))
            for index, length in enumerate(self.prompt_lengths(prompts))
        ]


def random_rollout(network: Decoder, prompt: list[int], length: int, random: np.random.Generator) -> Rollout:
    """One that has not ended, with its work spread evenly over the experts."""
    vocabulary, (layers, active), experts = network.config.vocab_size, network.route_shape, None
    if layers:
        first = random.integers(
            count := network.config.num_experts, size=(len(prompt) + length - 1, layers, 1)
        )
        experts = ((first + np.arange(active) * (count // active)) % count).astype(np.int16)
    tokens, logprobs = random.integers(vocabulary, size=length).tolist(), np.full(length, -np.log(vocabulary))
    return Rollout(prompt, tokens, logprobs, experts, np.zeros(length, np.int32), None)


def cap_memory(gib: float) -> torch.Tensor:
    """While the result lives, the GPU is as a card of `gib`, out of which CUDA's own memory comes too."""
    return torch.empty(torch.cuda.mem_get_info()[1] - int(gib * GIB), dtype=torch.uint8, device="cuda")


@contextmanager
def stopwatch() -> Iterator[Callable[[], float]]:
    """Yields a function that gives the seconds so far, once the GPU has caught up."""

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    yield lambda: now() - start


def graph_seconds(work: Callable[[], object], repeats: int = 15) -> float:
    """The median time of `work` as a CUDA graph."""
    work()
    if not torch.cuda.is_available():
        with stopwatch() as elapsed:
            work()
            return elapsed()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        work()
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)


def copy_bandwidth(setup: Setup) -> float:
    """Bytes read and written a second."""
    source = torch.randn(2**10 if setup.tiny else 2**29, device=setup.device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(_eager_seconds(lambda: target.copy_(source)) for _ in range(3))


def _eager_seconds(work: Callable[[], object], repeats: int = 20) -> float:
    with stopwatch() as elapsed:
        for _ in range(repeats):
            work()
        return elapsed() / repeats
