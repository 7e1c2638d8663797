"""Llama, Qwen2 and Qwen3: plain attention, which differs among them only in its biases and norms."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

from rlmath.model.families.family import Family
from rlmath.model.layers.gqa import GQA, WIDEST_HEAD
from rlmath.model.layers.moe import MLP
from rlmath.model.layers.rotary import Rotary


class Llama(Family):
    title, model_types = "Llama or Qwen", ("llama", "qwen2", "qwen3")
    extra_keys: ClassVar = {"rope_theta": ["rope_parameters"], "rope_scaling": ["rope_parameters"]}

    def build_layer(self, body: Any, index: int) -> tuple[GQA, MLP]:
        stock = body.layers[index]
        return GQA(stock.self_attn, index, Rotary(body.rotary_emb), self.norm), MLP(stock.mlp)

    def unimplemented(self, config: PreTrainedConfig) -> dict[str, bool]:
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return super().unimplemented(config) | {f"heads wider than {WIDEST_HEAD}": dim > WIDEST_HEAD}
