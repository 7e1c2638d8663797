"""Kimi Linear, computed our way on the parameters of Transformers' model, under the same names.

The residual stream is fp32. Each block takes and returns the network's `dtype`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlmath.kernels.logprobs import TokenScores, matmul_fp32, score_tokens
from rlmath.kernels.packing import Packing
from rlmath.model.batch import Batch
from rlmath.model.cache import Cache, Prefill, Rows
from rlmath.model.kda import KDA
from rlmath.model.mla import MLA
from rlmath.model.moe import MoE
from rlmath.model.network import Network
from rlmath.model.norm import rms_norm


class DecoderLayer(nn.Module):
    def __init__(self, stock: Any, config: Any, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        kind = config.layer_types[index]
        mixer = KDA if kind == "linear_attention" else MLA
        self.self_attn = mixer(stock.self_attn, cache_index=config.layer_types[:index].count(kind))
        self.is_sparse = config.mlp_layer_types[index] == "sparse"
        self.mlp = MoE(stock.mlp) if self.is_sparse else stock.mlp
        self.input_layernorm = stock.input_layernorm
        self.post_attention_layernorm = stock.post_attention_layernorm

    def forward(
        self, x: Tensor, packing: Packing, replayed: Tensor | None, prefill: Prefill | None
    ) -> tuple[Tensor, Tensor | None]:
        x = x + self.self_attn(rms_norm(x, self.input_layernorm).to(self.dtype), packing, prefill)
        normed = rms_norm(x, self.post_attention_layernorm).to(self.dtype)
        update, chosen = self.mlp(normed, replayed) if self.is_sparse else (self.mlp(normed), None)
        return x + update, chosen

    def step(self, x: Tensor, cache: Cache, rows: Rows) -> tuple[Tensor, Tensor | None]:
        x = x + self.self_attn.step(rms_norm(x, self.input_layernorm).to(self.dtype), cache, rows)
        normed = rms_norm(x, self.post_attention_layernorm).to(self.dtype)
        update, chosen = self.mlp.step(normed) if self.is_sparse else (self.mlp(normed), None)
        return x + update, chosen


class KimiLinear(Network):
    def __init__(self, stock: PreTrainedModel, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.config = config = stock.config
        self.route_shape = (config.mlp_layer_types.count("sparse"), config.num_experts_per_tok)
        self.recomputes_layers = False
        self.model: Any = nn.Module()
        self.model.embed_tokens = stock.model.embed_tokens
        self.model.layers = nn.ModuleList(
            DecoderLayer(layer, config, index, dtype) for index, layer in enumerate(stock.model.layers)
        )
        self.model.norm = stock.model.norm
        self.lm_head = stock.lm_head

    def checkpoint_activations(self) -> None:
        self.recomputes_layers = True

    @property
    def output_head(self) -> Any:
        return self.lm_head

    def final_states(self, batch: Batch) -> Tensor:
        x, _ = self._run_packed(batch.inputs, batch.packing, batch.experts, None)
        return rms_norm(x.index_select(0, batch.scored), self.model.norm)

    def forward(self, batch: Batch, temperature: float = 1.0) -> TokenScores:
        hidden = self.final_states(batch).to(self.dtype)
        return score_tokens(hidden, self.lm_head.weight, batch.targets, temperature)

    def prefill(self, tokens: Tensor, packing: Packing, prefill: Prefill) -> Tensor:
        """Puts packed sequences in the cache. Returns their experts, as [tokens, MoE layers, active]."""
        _, routes = self._run_packed(tokens, packing, None, prefill)
        return self._stack(routes, tokens)

    def step(self, tokens: Tensor, cache: Cache, rows: Rows) -> tuple[Tensor, Tensor]:
        """Feeds each row one token. Returns the fp32 logits of the next, and the experts used."""
        x, routes = self.model.embed_tokens(tokens).float(), []
        with self.autocast():
            for layer in self.model.layers:
                x, chosen = layer.step(x, cache, rows)
                routes.append(chosen)
        hidden = rms_norm(x, self.model.norm).to(self.dtype)
        return matmul_fp32(hidden, self.lm_head.weight.T), self._stack(routes, tokens)

    def _run_packed(
        self, tokens: Tensor, packing: Packing, experts: Tensor | None, prefill: Prefill | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        x, routes = self.model.embed_tokens(tokens).float(), []
        to_replay = iter(() if experts is None else experts.unbind(1))
        with self.autocast():
            for layer in self.model.layers:
                inputs = (x, packing, next(to_replay, None) if layer.is_sparse else None, prefill)
                if self.recomputes_layers and torch.is_grad_enabled():
                    x, chosen = checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
                else:
                    x, chosen = layer(*inputs)
                routes.append(chosen)
        return x, routes

    def _stack(self, routes: list[Tensor | None], tokens: Tensor) -> Tensor:
        sparse = [chosen for chosen in routes if chosen is not None]
        stacked = torch.stack(sparse, dim=1) if sparse else tokens.new_empty(len(tokens), *self.route_shape)
        return stacked.to(torch.int16)
