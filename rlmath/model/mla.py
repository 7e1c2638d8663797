"""The multi-head latent attention layer, which in Kimi Linear has no position encoding."""

from typing import Any

import torch
from torch import Tensor, nn

from rlmath.kernels.attention import causal_attention
from rlmath.kernels.mla_step import mla_step
from rlmath.kernels.packing import Packing
from rlmath.model.cache import Cache, Prefill, Rows
from rlmath.model.lora import low_rank_updates
from rlmath.model.norm import rms_norm


class MLA(nn.Module):
    def __init__(self, stock: Any, cache_index: int) -> None:
        super().__init__()
        self.cache_index = cache_index
        self.heads, self.rank, self.scale = stock.num_heads, stock.kv_lora_rank, stock.scaling
        self.key_dim = stock.qk_nope_head_dim
        self.q_proj = stock.q_proj
        self.q_a_proj, self.q_a_layernorm, self.q_b_proj = stock.q_a_proj, stock.q_a_layernorm, stock.q_b_proj
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = stock.kv_a_proj_with_mqa, stock.kv_a_layernorm
        self.kv_b_proj, self.o_proj = stock.kv_b_proj, stock.o_proj

    def forward(self, x: Tensor, packing: Packing, prefill: Prefill | None) -> Tensor:
        compressed = self._compress(x)
        if prefill is not None:
            prefill.cache.pages[self.cache_index].flatten(0, 1)[prefill.cells] = compressed
        latent, shared_key = compressed[:, : self.rank], compressed[:, None, self.rank :]
        expanded = self.kv_b_proj(latent).unflatten(1, (self.heads, -1))
        k = torch.cat([expanded[..., : self.key_dim], shared_key.expand(-1, self.heads, -1)], dim=-1)
        output = causal_attention(self._queries(x), k, expanded[..., self.key_dim :], self.scale, packing)
        return self.o_proj(output.flatten(1))

    def step(self, x: Tensor, cache: Cache, rows: Rows) -> Tensor:
        """Never expands the cache: `kv_b_proj` moves onto the query, and onto the attended latent."""
        pages = cache.pages[self.cache_index]
        pages.flatten(0, 1)[rows.cells] = self._compress(x)
        q = self._queries(x)
        q_key, q_shared = q[..., : self.key_dim], q[..., self.key_dim :]
        to_keys, to_values = self._split_by_head(self.kv_b_proj.weight)
        updates = [(down, *self._split_by_head(up)) for down, up in low_rank_updates(self.kv_b_proj)]

        q_latent = torch.einsum("bhk,hkr->bhr", q_key, to_keys)
        for down, up_keys, _ in updates:
            q_latent = q_latent + torch.einsum("bhk,hkr->bhr", q_key, up_keys) @ down
        q = torch.cat([q_latent, q_shared], dim=-1)
        latent = mla_step(q, pages, rows.table, rows.lengths, self.rank, self.scale)
        output = torch.einsum("bhr,hvr->bhv", latent, to_values)
        for down, _, up_values in updates:
            output = output + torch.einsum("bhr,hvr->bhv", latent @ down.T, up_values)
        return self.o_proj(output.flatten(1))

    def _queries(self, x: Tensor) -> Tensor:
        if self.q_proj is not None:
            q = self.q_proj(x)
        else:
            q = self.q_b_proj(rms_norm(self.q_a_proj(x), self.q_a_layernorm).to(x.dtype))
        return q.unflatten(1, (self.heads, -1))

    def _compress(self, x: Tensor) -> Tensor:
        """What the cache keeps of a token: its normalised latent, then the key part that heads share."""
        projected = self.kv_a_proj_with_mqa(x)
        latent = rms_norm(projected[:, : self.rank], self.kv_a_layernorm).to(x.dtype)
        return torch.cat([latent, projected[:, self.rank :]], dim=-1)

    def _split_by_head(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        by_head = weight.unflatten(0, (self.heads, -1))
        return by_head[:, : self.key_dim], by_head[:, self.key_dim :]
