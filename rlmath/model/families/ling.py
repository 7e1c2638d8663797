"""Ling 3.0: Kimi Linear's layers, with a bounded forget gate, rotary positions and a gate on MLA's output."""

import re
from typing import Any

from transformers import PreTrainedConfig

from rlmath.model.families.family import Family, cache_index
from rlmath.model.families.layout import ReleaseLayout
from rlmath.model.layers.kda import KDA
from rlmath.model.layers.mla import MLA
from rlmath.model.layers.moe import MLP, MoE, SigmoidMoE
from rlmath.model.layers.rotary import Rotary

_RENAMED = {
    "embed_tokens": "word_embeddings",
    "self_attn": "attention",
    "forget_gate.": "",
    "e_score_correction_bias": "expert_bias",
}
# The makers' switches that Transformers ignores, with the values that it computes, as we do.
_FIXED = {
    "rope_interleave": True,
    "use_mla_nope": False,
    "score_function": "sigmoid",
    "scoring_func": "sigmoid",
    "use_nGPT": False,
    "value_norm": False,
    "up_proj_norm": False,
    "scale_router_input": False,
}


class LingLayout(ReleaseLayout):
    splits_convolution = has_untrained_parts = True
    stored_in_fp32 = ("A_log", "dt_bias", "expert_bias")

    def name(self, name: str, config: PreTrainedConfig) -> str:
        if ".o_proj." in name and config.layer_types[int(name.split(".")[2])] == "full_attention":
            name = name.replace("o_proj", "dense")
        for ours, theirs in _RENAMED.items():
            name = name.replace(ours, theirs)
        return name

    def config(self, config: PreTrainedConfig) -> dict[str, Any]:
        # Transformers stores some keys under other names, and puts the rotary width in `head_dim`.
        aliases = {key: getattr(config, key) for key in config.attribute_map}
        theirs = {"head_dim": config.linear_head_dim, "num_mtp_layers": 0, "num_nextn_predict_layers": 0}
        return super().config(config) | aliases | theirs | {"architectures": ["BailingMoeV3ForCausalLM"]}

    def is_untrained(self, name: str, config: PreTrainedConfig) -> bool:
        """The extra prediction layers are numbered on from the others."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return layer is not None and int(layer[1]) >= config.num_hidden_layers


class Ling(Family):
    title, model_types, layout, has_experts = "Ling 3.0", ("bailing_hybrid",), LingLayout(), True
    fp32_weights = (*LingLayout.stored_in_fp32, "conv1d.weight", ".gate.weight", "correction_bias")

    def build_layer(self, body: Any, index: int) -> tuple[KDA | MLA, MLP | MoE]:
        stock, config, place = body.layers[index], body.config, cache_index(body.config, index)
        feed_forward = SigmoidMoE(stock.mlp) if config.mlp_layer_types[index] == "sparse" else MLP(stock.mlp)
        if stock.block_type == "linear_attention":
            least_log_decay = config.kda_lower_bound if config.kda_safe_gate else None
            return KDA(stock.self_attn, place, least_log_decay), feed_forward
        return MLA(stock.self_attn, place, Rotary(body.rotary_emb, pairs_neighbours=True)), feed_forward

    def default_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {"num_key_value_heads": None}

    def config_rules(self, config: PreTrainedConfig) -> dict[str, bool]:
        return super().config_rules(config) | {
            f"{key} must be {str(value).lower()}": getattr(config, key, None) in (None, value)
            for key, value in _FIXED.items()
        }

    def unimplemented(self, config: PreTrainedConfig) -> dict[str, bool]:
        return super().unimplemented(config) | {
            "limits on SwiGLU": any([*config.swiglu_limits, *config.swiglu_limits_shared]),
            "MLA with fewer key heads": config.num_key_value_heads != config.num_attention_heads,
        }
