"""A family's model, computed with our layers on the parameters of Transformers' model, under the same names.

The residual stream is fp32. Each block takes and returns the network's `dtype`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlmath.kernels.add_norm import add_norm
from rlmath.kernels.logprobs import matmul_fp32, score_tokens
from rlmath.kernels.packing import Packing
from rlmath.kernels.softmax import TokenScores
from rlmath.model.batch import Batch
from rlmath.model.cache import Cache, Memory, Prefill, Rows
from rlmath.model.experts.split import split_experts
from rlmath.model.families import Family
from rlmath.model.layers.moe import MoE
from rlmath.model.layers.norm import enter_block, gain_of, normalize
from rlmath.model.layers.projection import StepWeights
from rlmath.model.network import Network
from rlmath.model.recomputation import Kept, activations_that_fit

Step = Callable[[Tensor, Cache, Rows], tuple[Tensor, Tensor]]
"""Feeds each row one token. Returns the fp32 logits of the next, and the experts used."""

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class DecoderLayer(nn.Module):
    def __init__(self, body: Any, index: int, family: Family, dtype: torch.dtype) -> None:
        super().__init__()
        stock, (mixer, feed_forward) = body.layers[index], family.build_layer(body, index)
        self.dtype, self.is_sparse = dtype, isinstance(feed_forward, MoE)
        self.mixer_name = "self_attn" if hasattr(stock, "self_attn") else "linear_attn"
        self.add_module(self.mixer_name, mixer)
        self.mlp = feed_forward
        self.input_layernorm = family.norm(stock.input_layernorm)
        self.post_attention_layernorm = family.norm(stock.post_attention_layernorm)

    @property
    def mixer(self) -> Any:
        return self.get_submodule(self.mixer_name)

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        replayed: Tensor | None,
        prefill: Prefill | None,
        recomputes_mixer: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        def mix(x: Tensor) -> tuple[Tensor, Tensor]:
            x, normed = enter_block(x, None, self.input_layernorm, self.dtype)
            return x, self.mixer(normed, packing, prefill)

        x, update = _recomputed(mix, x) if recomputes_mixer else mix(x)
        x, normed = enter_block(x, update, self.post_attention_layernorm, self.dtype)
        del update
        update, chosen = self.mlp(normed, replayed)
        return x + update, chosen


class Decoder(Network):
    def __init__(self, stock: PreTrainedModel, family: Family, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        body = stock.get_decoder()
        self.config = body.config
        self.recomputes_every_layer = False
        self.model: Any = nn.Module()
        self.model.embed_tokens = body.embed_tokens
        self.model.layers = nn.ModuleList(
            DecoderLayer(body, index, family, dtype) for index in range(len(body.layers))
        )
        self.model.norm = family.norm(body.norm)
        self.lm_head = stock.lm_head
        layers: Any = self.model.layers
        active = [layer.mlp.gate.top_k for layer in layers if layer.is_sparse]
        self.route_shape = (len(active), max(active, default=0))
        self.peers = next((experts.peers for experts in split_experts(self).values()), None)
        """The processes that hold the rest of the experts, if those are split. Each pass takes them all."""

    @property
    def memories(self) -> list[Memory]:
        return [layer.mixer.memory(self.dtype) for layer in self.model.layers]

    def checkpoint_activations(self) -> None:
        self.recomputes_every_layer = True

    @property
    def output_head(self) -> Any:
        return self.lm_head

    def final_states(self, batch: Batch) -> Tensor:
        x, _ = self._run_packed(batch.inputs, batch.packing, batch.experts, None)
        return normalize(x.index_select(0, batch.scored), self.model.norm, torch.float32)

    def forward(self, batch: Batch, temperature: float = 1.0) -> TokenScores:
        hidden = self.final_states(batch).to(self.dtype)
        return score_tokens(hidden, self.lm_head.weight, batch.targets, temperature)

    def prefill(
        self, tokens: Tensor, packing: Packing, prefill: Prefill | None, experts: Tensor | None = None
    ) -> Tensor:
        """Puts packed sequences in the cache. Returns their experts, as [tokens, MoE layers, active]."""
        _, routes = self._run_packed(tokens, packing, experts, prefill)
        return self._stack(routes, tokens)

    def make_step(self, fused: StepWeights) -> Step:
        """The step reads copies of the smaller weights. Refresh `fused` when they change."""

        def make_sum(norm: Any) -> Callable[[Tensor, Tensor], Tensor]:
            return partial(
                add_norm, weight=fused.derive(lambda: gain_of(norm)), epsilon=norm.variance_epsilon
            )

        layers = [
            (
                make_sum(layer.input_layernorm),
                layer.mixer.make_step(fused),
                make_sum(layer.post_attention_layernorm),
                layer.mlp.make_step(fused),
            )
            for layer in self.model.layers
        ]
        last_sum, head = make_sum(self.model.norm), fused.derive(lambda: self.lm_head.weight.to(self.dtype))

        def step(tokens: Tensor, cache: Cache, rows: Rows) -> tuple[Tensor, Tensor]:
            residual, routes = self.model.embed_tokens(tokens).float(), []
            update = torch.zeros_like(residual, dtype=self.dtype)
            for first_sum, mix, second_sum, feed_forward in layers:
                update = mix(first_sum(residual, update), cache, rows)
                update, chosen = feed_forward(second_sum(residual, update))
                routes.append(chosen)
            return matmul_fp32(last_sum(residual, update), head.T), self._stack(routes, tokens)

        return step

    def _run_packed(
        self, tokens: Tensor, packing: Packing, experts: Tensor | None, prefill: Prefill | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        kept = self._to_keep(len(tokens))
        x, routes = self.model.embed_tokens(tokens).float(), []
        to_replay = iter(() if experts is None else experts.unbind(1))
        for index, layer in enumerate(self.model.layers):
            inputs = (x, packing, next(to_replay, None) if layer.is_sparse else None, prefill)
            if (from_the_end := len(self.model.layers) - index) > kept.feed_forwards:
                x, chosen = _recomputed(layer, *inputs)
            else:
                x, chosen = layer(*inputs, recomputes_mixer=from_the_end > kept.mixers)
            routes.append(chosen)
        return x, routes

    def _to_keep(self, tokens: int) -> Kept:
        """The last layers keep theirs, which the backward pass frees before it comes to the rest."""
        if not torch.is_grad_enabled():
            return Kept(len(self.model.layers), len(self.model.layers))
        (tokens,) = self.peers.most(tokens) if self.peers else (tokens,)
        kept = Kept(0, 0) if self.recomputes_every_layer else activations_that_fit(self, tokens)
        # Recomputing the experts takes every peer, so all keep as few as the one with the least room.
        return Kept(*self.peers.least(*kept)) if self.peers else kept

    def _stack(self, routes: list[Tensor | None], tokens: Tensor) -> Tensor:
        sparse = [chosen for chosen in routes if chosen is not None]
        stacked = torch.stack(sparse, dim=1) if sparse else tokens.new_empty(len(tokens), *self.route_shape)
        return stacked.to(torch.int16)
