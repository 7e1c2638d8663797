"""The engine's side on the device: the cache, prefill, forks, and decoding steps in CUDA graphs."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmath.kernels.backend import use_triton
from rlmath.kernels.packing import Packing
from rlmath.kernels.transfer import send, stage
from rlmath.model.cache import PAGE_SIZE, Cache, Prefill, Rows
from rlmath.model.decoder import Decoder
from rlmath.model.layers.projection import StepWeights
from rlmath.rollout.capacity import Capacity
from rlmath.rollout.interface import SamplingParams
from rlmath.rollout.parking import Parking
from rlmath.rollout.sampling import sample_tokens
from rlmath.rollout.scheduler import SCRATCH, Prefix, Sample


class StepInput(NamedTuple):
    """One entry a row."""

    slots: np.ndarray
    positions: np.ndarray
    ages: np.ndarray
    uniforms: np.ndarray


class StepOutput(NamedTuple):
    tokens: np.ndarray
    logprobs: np.ndarray
    experts: np.ndarray


def bucket(rows: int) -> int:
    """The batch size of the graph that serves `rows`: a power of two, and past 32 a multiple of 32."""
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # One for the process, since cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream(device)


class Decoding:
    """A network with its one-token step."""

    def __init__(self, network: Decoder) -> None:
        self.network, self.fused = network, StepWeights(network.dtype)
        self.step = network.make_step(self.fused)


class Runner:
    def __init__(
        self,
        decoding: Decoding,
        capacity: Capacity,
        table: np.ndarray,
        params: SamplingParams,
        max_rows: int = 0,
    ) -> None:
        """`table` is the scheduler's, which keeps changing it."""
        self.decoding: Decoding | None = decoding
        self.params, self.device = params, decoding.network.device
        slots = 1 + capacity.running + capacity.waiting
        self.parking = Parking(self.device, capacity.lent_bytes)
        self.cache = Cache(decoding.network.memories, slots, 1 + capacity.pages, self.parking.empty)
        self.cache.clear_slot(SCRATCH)
        self.stepped_slot = SCRATCH
        self.parked: dict[int, list[Tensor]] = {}
        self.table, self.max_rows = table, max(max_rows, capacity.running)
        with torch.device(self.device):
            # By slot. A token goes from one step to the next without passing through the host.
            self.next_tokens = torch.zeros(len(table), dtype=torch.long)
            # By row: what a graph reads.
            self.integers = torch.zeros(4, self.max_rows, dtype=torch.long)
            self.pages = torch.zeros(self.max_rows, table.shape[1], dtype=torch.int32)
            self.uniforms = torch.zeros(self.max_rows, 2, dtype=torch.float64)
        self.uses_graphs = self.device.type == "cuda" and use_triton(self.device)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}

    def use_weights(self, network: Decoder) -> None:
        """A network that is already in use is refreshed in place, where the graphs read it."""
        if self.decoding is None:
            self.decoding = Decoding(network)
        else:
            self.decoding.fused.refresh()

    def drop_weights(self) -> None:
        self.decoding = None
        self.graphs.clear()

    def prefill(self, prefixes: Sequence[Prefix]) -> None:
        """Reads each prefix up to its last token. Feeding that one is its samples' first step."""
        assert self.decoding is not None
        network = self.decoding.network
        for prefix in prefixes:
            if len(prefix.tokens) == 1:
                self.cache.clear_slot(prefix.slot)
                prefix.experts = np.empty((0, *network.route_shape), np.int16)
        self._prefill(network, [prefix for prefix in prefixes if prefix.begun])
        self._prefill(network, [prefix for prefix in prefixes if not prefix.begun and len(prefix.tokens) > 1])

    def _prefill(self, network: Decoder, prefixes: list[Prefix]) -> None:
        if not prefixes:
            return
        lengths = [len(prefix.tokens) - 1 for prefix in prefixes]
        cells = [
            (np.array(prefix.pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[:length]
            for prefix, length in zip(prefixes, lengths, strict=True)
        ]
        where = Prefill(self.cache, self._send([p.slot for p in prefixes]), self._send(np.concatenate(cells)))
        # A rollout that is continued keeps its experts, which the learner will replay.
        routes = [p.begun.experts for p in prefixes if p.begun and p.begun.experts is not None]
        replayed = send(np.concatenate(routes), self.device) if routes else None
        tokens = self._send(np.concatenate([prefix.tokens[:-1] for prefix in prefixes]))
        experts = network.prefill(tokens, Packing(lengths, self.device), where, replayed)
        for prefix, chosen in zip(prefixes, experts.cpu().split(lengths), strict=True):
            prefix.experts = chosen.numpy()

    def fork(self, samples: Sequence[Sample]) -> None:
        """Starts samples from their one prefilled prefix."""
        prefix = samples[0].prefix
        slots = [sample.slot for sample in samples]
        new_slots, new_pages = self._send(slots), self._send(self.table[slots, len(prefix.pages) - 1])
        self.cache.fork(prefix.slot, prefix.pages[-1], new_slots, new_pages, self.stepped_slot)
        self.next_tokens.index_fill_(0, new_slots, prefix.tokens[-1])

    def park(self, slot: int, pages: np.ndarray) -> None:
        self.parked[slot] = [part[:, self._send(pages)].cpu() for part in self.cache.page_stacks]

    def resume(self, slot: int, pages: np.ndarray) -> None:
        for part, parked in zip(self.cache.page_stacks, self.parked.pop(slot), strict=True):
            part[:, self._send(pages)] = parked.to(self.device)

    def step(self, inputs: StepInput, at_least: int = 0) -> Callable[[], StepOutput]:
        """Starts a step of `at_least` so many rows, and returns the function that waits for its results."""
        slots, positions, ages, uniforms = inputs
        rows, self.stepped_slot = len(slots), int(slots[0]) if len(slots) else SCRATCH
        size = max(rows, at_least)
        size = min(bucket(size), self.max_rows) if self.uses_graphs else size
        cells = self.table[slots, positions // PAGE_SIZE].astype(np.int64) * PAGE_SIZE + positions % PAGE_SIZE
        integers = np.full(self.integers.shape, SCRATCH)
        integers[:, :rows] = slots, ages, positions, cells
        self.integers.copy_(stage(integers, self.device), non_blocking=True)
        self.pages[:size].copy_(stage(self.table[integers[0, :size]], self.device), non_blocking=True)
        self.uniforms[:rows].copy_(stage(uniforms, self.device), non_blocking=True)

        outputs = self._replay(size) if self.uses_graphs else self._decode(size)
        on_host = [output[:rows].to("cpu", non_blocking=True) for output in outputs]
        copied = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        if self.uses_graphs:
            # Before torch unmaps a graph's memory it waits only for the stream that captured it.
            _capture_stream(self.device).wait_stream(torch.cuda.current_stream())

        def read() -> StepOutput:
            if copied is not None:
                copied.synchronize()
            return StepOutput(*(output.numpy() for output in on_host))

        return read

    def _decode(self, size: int) -> tuple[Tensor, ...]:
        slots, ages, positions, cells = self.integers[:, :size]
        assert self.decoding is not None
        self.cache.keep_idle(SCRATCH)
        rows = Rows(slots, ages, positions, positions + 1, cells, self.pages[:size])
        logits, experts = self.decoding.step(self.next_tokens[slots], self.cache, rows)
        tokens, logprobs = sample_tokens(logits, self.uniforms[:size], self.params)
        self.next_tokens[slots] = tokens
        return tokens, logprobs, experts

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
            # A capture cannot reuse or release what the allocator has cached.
            torch.cuda.empty_cache()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.graphs[size] = graph, self._decode(size)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return outputs

    def _send(self, values: list | np.ndarray) -> Tensor:
        return send(np.array(values, np.int64), self.device)
