"""The multi-head latent attention layer, with or without rotary positions and a gate for each head."""

from typing import Any

import torch
from torch import Tensor, nn

from rlmath.kernels.attention import causal_attention
from rlmath.kernels.mla_heads import keys_and_values
from rlmath.kernels.mla_step import mla_step
from rlmath.kernels.packing import Packing
from rlmath.model.cache import Cache, Memory, MixerStep, Part, Prefill, Rows
from rlmath.model.layers.activations import Activations
from rlmath.model.layers.norm import normalize
from rlmath.model.layers.projection import StepWeights, project, project_each
from rlmath.model.layers.rotary import Rotate


class MLA(nn.Module):
    def __init__(self, stock: Any, cache_index: int, rotate: Rotate | None) -> None:
        super().__init__()
        self.cache_index = cache_index
        self.heads, self.rank, self.scale = stock.num_heads, stock.kv_lora_rank, stock.scaling
        self.key_dim, self.shared_dim, self.rotate = stock.qk_nope_head_dim, stock.qk_rope_head_dim, rotate
        self.q_proj = stock.q_proj
        self.q_a_proj, self.q_a_layernorm, self.q_b_proj = stock.q_a_proj, stock.q_a_layernorm, stock.q_b_proj
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = stock.kv_a_proj_with_mqa, stock.kv_a_layernorm
        self.kv_b_proj, self.o_proj = stock.kv_b_proj, stock.o_proj
        self.g_proj = getattr(stock, "g_proj", None)

    def memory(self, dtype: torch.dtype) -> Memory:
        return Memory(per_token=(Part("latents", (self.rank + self.shared_dim,), dtype),))

    @property
    def activations(self) -> Activations:
        queries = self.heads * (self.key_dim + self.shared_dim)
        return Activations(widest=queries, kept=12 * queries)

    def forward(self, x: Tensor, packing: Packing, prefill: Prefill | None) -> Tensor:
        q, projected = project_each(x, [self.q_proj or self.q_a_proj], [self.kv_a_proj_with_mqa])
        q, compressed = self._queries(q, packing.position), self._compress(projected, packing.position)
        if prefill is not None:
            prefill.cache.part("latents", self.cache_index).flatten(0, 1)[prefill.cells] = compressed
        latent, shared_key = compressed[:, : self.rank], compressed[:, None, self.rank :]
        expanded = project(latent, self.kv_b_proj).unflatten(1, (self.heads, -1))
        k, v = keys_and_values(expanded, shared_key, self.key_dim)
        output = causal_attention(q, k, v, self.scale, packing)
        if self.g_proj is not None:
            output = output * project(x, self.g_proj).sigmoid()[..., None]
        return project(output.flatten(1), self.o_proj)

    def make_step(self, fused: StepWeights) -> MixerStep:
        """A step never expands the cache: `kv_b_proj` moves onto the query, and onto the attended latent."""
        gates = [] if self.g_proj is None else [self.g_proj]
        to_inputs = fused.fuse(self.q_proj or self.q_a_proj, self.kv_a_proj_with_mqa, *gates)
        expansion, to_output = fused.projection(self.kv_b_proj), fused.fuse(self.o_proj)
        keys, values = self._split_by_head(expansion.weight)
        down, ups = expansion.down, [] if expansion.up is None else self._split_by_head(expansion.up)

        def absorb(q: Tensor) -> Tensor:
            return q @ keys if down is None else (q @ ups[0] @ down).baddbmm_(q, keys)

        def expand(x: Tensor) -> Tensor:
            return x @ values.mT if down is None else (x @ down.T @ ups[1].mT).baddbmm_(x, values.mT)

        def step(x: Tensor, cache: Cache, rows: Rows) -> Tensor:
            q, projected, *gate = to_inputs.split(x)
            pages, q = cache.part("latents", self.cache_index), self._queries(q, rows.positions)
            pages.flatten(0, 1)[rows.cells] = self._compress(projected, rows.positions)
            q_latent = absorb(q[..., : self.key_dim].transpose(0, 1)).transpose(0, 1)
            latent = mla_step(q_latent, q[..., self.key_dim :], pages, rows.table, rows.lengths, self.scale)
            output = expand(latent.transpose(0, 1)).transpose(0, 1)
            return to_output((output * gate[0].sigmoid()[..., None] if gate else output).flatten(1))

        return step

    def _queries(self, q: Tensor, positions: Tensor) -> Tensor:
        if self.q_proj is None:
            q = project(normalize(q, self.q_a_layernorm, q.dtype), self.q_b_proj)
        q = q.unflatten(1, (self.heads, -1))
        if self.rotate:
            q = torch.cat([q[..., : self.key_dim], self.rotate(q[..., self.key_dim :], positions)], dim=-1)
        return q

    def _compress(self, projected: Tensor, positions: Tensor) -> Tensor:
        """What the cache keeps of a token: its normalised latent, then the key part that heads share."""
        latent = normalize(projected[:, : self.rank], self.kv_a_layernorm, projected.dtype)
        shared_key = projected[:, self.rank :]
        return torch.cat([latent, self.rotate(shared_key, positions) if self.rotate else shared_key], dim=-1)

    def _split_by_head(self, weight: Tensor) -> list[Tensor]:
        by_head = weight.unflatten(0, (self.heads, -1))
        return [by_head[:, : self.key_dim], by_head[:, self.key_dim :]]
