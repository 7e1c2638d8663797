"""The engine's side on the device: the cache, prefill, forks, and decoding steps in CUDA graphs."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmath.kernels.backend import use_triton
from rlmath.kernels.packing import Packing
from rlmath.model.cache import PAGE_SIZE, Cache, Prefill, Rows
from rlmath.model.kimi import KimiLinear
from rlmath.rollout.capacity import Capacity
from rlmath.rollout.interface import SamplingParams
from rlmath.rollout.sampling import sample_tokens
from rlmath.rollout.scheduler import SCRATCH, Group, Sample


class StepInput(NamedTuple):
    """One entry a row."""

    slots: np.ndarray
    tokens: np.ndarray
    positions: np.ndarray
    ages: np.ndarray
    uniforms: np.ndarray


class StepOutput(NamedTuple):
    tokens: np.ndarray
    logprobs: np.ndarray
    experts: np.ndarray


def bucket(rows: int) -> int:
    """The batch size of the graph that serves `rows`: a power of two, and past 64 a multiple of 64."""
    return max(8, 1 << (rows - 1).bit_length()) if rows <= 64 else -(-rows // 64) * 64


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # One for the process, since cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream(device)


class Runner:
    """Lives for one call to the engine, and takes the cache and the graphs with it."""

    def __init__(self, network: KimiLinear, capacity: Capacity, longest: int, params: SamplingParams) -> None:
        self.network, self.params, self.device = network, params, network.device
        slots = 1 + capacity.running + capacity.waiting
        self.cache = Cache(network.config, slots, 1 + capacity.pages, network.dtype, self.device)
        self.cache.clear_slot(SCRATCH)
        self.table = torch.full((1 + capacity.running, longest), SCRATCH, device=self.device)
        self.max_rows = capacity.running
        self.integers = torch.zeros(4, self.max_rows, dtype=torch.long, device=self.device)
        self.uniforms = torch.zeros(self.max_rows, 2, dtype=torch.float64, device=self.device)
        self.uses_graphs = self.device.type == "cuda" and use_triton(self.device)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}

    def prefill(self, groups: Sequence[Group]) -> None:
        """Reads each prompt up to its last token. Feeding that one is its samples' first step."""
        for group in groups:
            if len(group.request.prompt) == 1:
                self.cache.clear_slot(group.slot)
                group.experts = np.empty((0, *self.network.route_shape), np.int16)
        groups = [group for group in groups if len(group.request.prompt) > 1]
        if not groups:
            return
        prefixes = [group.request.prompt[:-1] for group in groups]
        lengths = [len(prefix) for prefix in prefixes]
        cells = [
            (np.array(group.pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[:length]
            for group, length in zip(groups, lengths, strict=True)
        ]
        where = Prefill(
            self.cache, self._send([group.slot for group in groups]), self._send(np.concatenate(cells))
        )
        experts = self.network.prefill(
            self._send(np.concatenate(prefixes)), Packing(lengths, self.device), where
        )
        for group, chosen in zip(groups, experts.cpu().split(lengths), strict=True):
            group.experts = chosen.numpy()

    def fork(self, samples: Sequence[Sample]) -> None:
        """Starts samples of one group from its prefilled prompt."""
        group = samples[0].group
        slots, pages = self._send([s.slot for s in samples]), self._send([s.pages for s in samples])
        self.table[slots, : pages.shape[1]] = pages
        self.cache.fork(group.slot, group.pages[-1], slots, pages[:, len(group.pages) - 1])

    def step(self, inputs: StepInput) -> StepOutput:
        rows = len(inputs.slots)
        integers = np.full(self.integers.shape, SCRATCH)
        integers[:, :rows] = inputs.slots, inputs.tokens, inputs.positions, inputs.ages
        self.integers.copy_(torch.from_numpy(integers))
        self.uniforms[:rows] = torch.from_numpy(inputs.uniforms)
        outputs = self._replay(min(bucket(rows), self.max_rows)) if self.uses_graphs else self._decode(rows)
        return StepOutput(*(output[:rows].cpu().numpy() for output in outputs))

    def _decode(self, size: int) -> tuple[Tensor, ...]:
        slots, tokens, positions, ages = self.integers[:, :size]
        table = self.table[slots]
        cells = table.gather(1, positions[:, None] // PAGE_SIZE)[:, 0] * PAGE_SIZE + positions % PAGE_SIZE
        logits, experts = self.network.step(
            tokens, self.cache, Rows(slots, ages, positions + 1, cells, table)
        )
        return *sample_tokens(logits, self.uniforms[:size], self.params), experts

    def _replay(self, size: int) -> tuple[Tensor, ...]:
        if size in self.graphs:
            graph, outputs = self.graphs[size]
            graph.replay()
            return outputs
        # A size's first step runs eagerly, which also compiles its kernels. Capturing then runs nothing.
        stream, graph = _capture_stream(self.device), torch.cuda.CUDAGraph()
        pool = next((earlier.pool() for earlier, _ in self.graphs.values()), None)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self._decode(size)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.graphs[size] = graph, self._decode(size)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return outputs

    def _send(self, values: list | np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.device)
