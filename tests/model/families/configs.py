"""A tiny model of each family, between them with every option that our layers implement."""

from tests.helpers import TINY_KIMI

_PLAIN = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
_HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN35 = {
    **_PLAIN,
    **_HYBRID,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1000.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
LLAMA = _PLAIN | {
    "model_type": "llama",
    "rope_parameters": {"rope_type": "llama3", "rope_theta": 1000.0, **_LLAMA3},
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": True,
}
QWEN35 = _QWEN35 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True}
QWEN35_MOE = _QWEN35 | _EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 16}
del QWEN35_MOE["intermediate_size"]
LING = {
    **_PLAIN,
    **_HYBRID,
    **_EXPERTS,
    "model_type": "bailing_hybrid",
    "num_key_value_heads": 4,
    "head_dim": 16,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 12,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "rope_theta": 1000.0,
}
FAMILIES = {
    "kimi_linear": TINY_KIMI | {"hidden_size": 32, "moe_intermediate_size": 32},
    "llama": LLAMA,
    "qwen2": _PLAIN | {"model_type": "qwen2", "num_key_value_heads": 1},
    "qwen3": _PLAIN
    | {"model_type": "qwen3", "head_dim": 12, "max_position_embeddings": 256, "rope_parameters": _YARN},
    "qwen3_5": QWEN35,
    "qwen3_5_moe": QWEN35_MOE,
    "ling": LING,
    "ling-unbounded": LING | {"kda_safe_gate": False, "q_lora_rank": None},
}
WITH_EXPERTS = {name: config for name, config in FAMILIES.items() if "num_experts" in config}
