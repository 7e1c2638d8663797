"""The published models' sizes. What is left out is Transformers' default, which is the model's own."""

from typing import Any

_MLA_LAYERS = (3, 7, 11, 15, 19, 23, 26)
SHAPES: dict[str, dict[str, Any]] = {
    "kimi-linear-48b": {
        "vocab_size": 163840,
        "layer_types": [
            "full_attention" if index in _MLA_LAYERS else "linear_attention" for index in range(27)
        ],
    },
    "qwen3-4b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "qwen3.5-35b": {"model_type": "qwen3_5_moe_text", "vocab_size": 248320},
    "ling-3.0-tiny": {
        "model_type": "bailing_hybrid",
        "vocab_size": 157184,
        "hidden_size": 1536,
        "intermediate_size": 4608,
        "num_hidden_layers": 24,
        "layer_group_size": 4,
        "num_attention_heads": 16,
        "q_lora_rank": 256,
        "first_k_dense_replace": 1,
        "num_experts": 128,
        "moe_intermediate_size": 512,
    },
}
SMALL_CARD_RECIPES = {"kimi-linear-48b": "kimi-linear-48b-int4", "ling-3.0-tiny": "ling-tiny-lora"}

_SMALL = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_HYBRID = _SMALL | {"layer_types": ["linear_attention", "full_attention"], "moe_intermediate_size": 32}
_SHRUNK: dict[str, dict[str, Any]] = {
    "kimi-linear-48b": _HYBRID
    | {"intermediate_size": 32, "linear_num_heads": 2, "linear_head_dim": 16, "kv_lora_rank": 16}
    | {"num_experts": 8, "num_experts_per_token": 2},
    "qwen3-4b": _SMALL | {"intermediate_size": 32, "num_key_value_heads": 1},
    "qwen3.5-35b": _HYBRID | {"num_experts": 16, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "ling-3.0-tiny": _HYBRID | {"intermediate_size": 32, "num_experts": 16},
}
TINY = {name: SHAPES[name] | changes for name, changes in _SHRUNK.items()}
