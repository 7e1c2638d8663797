"""Plain attention, in which neighbouring query heads may share a key and a value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlmath.kernels.attention import causal_attention
from rlmath.kernels.gqa_heads import HeadNorms, Heads, enter_heads
from rlmath.kernels.gqa_step import gqa_step
from rlmath.kernels.packing import Packing
from rlmath.model.cache import Cache, Memory, MixerStep, Part, Prefill, Rows
from rlmath.model.layers.activations import Activations
from rlmath.model.layers.norm import gain_of, normalize
from rlmath.model.layers.projection import StepWeights, project, project_each
from rlmath.model.layers.rotary import Rotary

# The fused kernels go no wider.
WIDEST_HEAD = 256


class GQA(nn.Module):
    def __init__(self, stock: Any, cache_index: int, rotate: Rotary, norm: Callable[[Any], Any]) -> None:
        """`norm` adapts the stock layer's query and key norms, if it has any."""
        super().__init__()
        self.cache_index, self.rotate = cache_index, rotate
        self.dim, self.scale = stock.head_dim, stock.scaling
        self.heads, self.key_heads = stock.config.num_attention_heads, stock.config.num_key_value_heads
        self.q_proj, self.k_proj, self.v_proj = stock.q_proj, stock.k_proj, stock.v_proj
        self.o_proj, self.has_norms = stock.o_proj, hasattr(stock, "q_norm")
        if self.has_norms:
            self.q_norm, self.k_norm = norm(stock.q_norm), norm(stock.k_norm)

    def memory(self, dtype: torch.dtype) -> Memory:
        return Memory(per_token=(Part("keys_values", (2, self.key_heads, self.dim), dtype),))

    @property
    def activations(self) -> Activations:
        """For cuDNN, the last sequence's queries, keys and values may be kept a second time, with padding."""
        queries = len(self.q_proj.weight)
        return Activations(widest=queries, kept=4 * queries + 16 * self.heads * self.dim)

    def forward(self, x: Tensor, packing: Packing, prefill: Prefill | None) -> Tensor:
        (q, k, v), gate = self._heads(*project_each(x, [self.q_proj], [self.k_proj], [self.v_proj]))
        if self.has_norms:
            q, k = normalize(q, self.q_norm, q.dtype), normalize(k, self.k_norm, k.dtype)
        q, k = self.rotate(q, packing.position), self.rotate(k, packing.position)
        if prefill is not None:
            self._pages(prefill.cache).flatten(0, 1)[prefill.cells] = torch.stack([k, v], dim=1)
        return project(_gated(causal_attention(q, k, v, self.scale, packing), gate), self.o_proj)

    def make_step(self, fused: StepWeights) -> MixerStep:
        to_inputs, to_output = fused.fuse(self.q_proj, self.k_proj, self.v_proj), fused.fuse(self.o_proj)
        rotation, norms = self.rotate.rotation, None
        if self.has_norms:
            q_gain, k_gain = (fused.derive(partial(gain_of, norm)) for norm in (self.q_norm, self.k_norm))
            norms = HeadNorms(q_gain, k_gain, self.q_norm.variance_epsilon)

        def step(x: Tensor, cache: Cache, rows: Rows) -> Tensor:
            (heads, gate), pages = self._heads(*to_inputs.split(x)), self._pages(cache)
            q = enter_heads(heads, norms, rotation, rows.positions, pages, rows.cells)
            return to_output(_gated(gqa_step(q, pages, rows.table, rows.lengths, self.scale), gate))

        return step

    def _heads(self, *projected: Tensor) -> tuple[Heads, Tensor]:
        """Where the query's projection is twice as wide as a head, its second half gates the output."""
        q, gate = projected[0].unflatten(1, (self.heads, -1)).tensor_split([self.dim], dim=-1)
        return Heads(q, *(part.unflatten(1, (self.key_heads, self.dim)) for part in projected[1:])), gate

    def _pages(self, cache: Cache) -> Tensor:
        return cache.part("keys_values", self.cache_index)


def _gated(output: Tensor, gate: Tensor) -> Tensor:
    return (output * gate.sigmoid() if gate.shape[-1] else output).flatten(1)
