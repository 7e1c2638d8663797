"""Qwen3.5's text model: three Gated DeltaNet layers to one of gated attention, dense or with experts."""

import re
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from rlmath.model.families.family import Family, cache_index
from rlmath.model.families.layout import ReleaseLayout
from rlmath.model.layers.gdn import GDN
from rlmath.model.layers.gqa import GQA, WIDEST_HEAD
from rlmath.model.layers.moe import MLP, MoE, SoftmaxMoE
from rlmath.model.layers.norm import ZeroCenteredNorm
from rlmath.model.layers.rotary import Rotary


class Qwen35Layout(ReleaseLayout):
    stacks_experts = has_untrained_parts = True
    stored_in_fp32 = ("A_log", "linear_attn.norm.weight")

    def name(self, name: str, config: PreTrainedConfig) -> str:
        return re.sub(r"^model\.", "model.language_model.", name)

    def is_untrained(self, name: str, config: PreTrainedConfig) -> bool:
        return name.startswith(("model.visual.", "mtp."))


class Qwen35(Family):
    title, model_types, layout = "Qwen3.5", ("qwen3_5", "qwen3_5_text"), Qwen35Layout()
    fp32_weights = Qwen35Layout.stored_in_fp32
    extra_keys: ClassVar = {"full_attention_interval": ["layer_types"]}
    extra_lora_targets = ("in_proj_qkv", "out_proj")

    def build_layer(self, body: Any, index: int) -> tuple[GDN | GQA, MLP | MoE]:
        stock, place = body.layers[index], cache_index(body.config, index)
        feed_forward = SoftmaxMoE(stock.mlp) if self.has_experts else MLP(stock.mlp)
        if stock.block_type == "linear_attention":
            return GDN(stock.linear_attn, place), feed_forward
        # Text has the same position on each of the rotation's three axes, which makes it the usual one.
        return GQA(stock.self_attn, place, Rotary(body.rotary_emb), self.norm), feed_forward

    def norm(self, stock: Any) -> ZeroCenteredNorm:
        return ZeroCenteredNorm(stock)

    def unimplemented(self, config: PreTrainedConfig) -> dict[str, bool]:
        return super().unimplemented(config) | {
            f"heads wider than {WIDEST_HEAD}": config.head_dim > WIDEST_HEAD,
            "linear attention whose keys and values differ in width": (
                config.linear_key_head_dim != config.linear_value_head_dim
            ),
        }


class Qwen35MoE(Qwen35):
    title, model_types, has_experts = "Qwen3.5 MoE", ("qwen3_5_moe", "qwen3_5_moe_text"), True
