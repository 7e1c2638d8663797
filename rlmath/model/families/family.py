"""What a family's file defines."""

from collections.abc import Mapping
from typing import Any, ClassVar

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlmath.model.families.layout import ReleaseLayout
from rlmath.model.layers.moe import MLP, MoE
from rlmath.model.layers.rotary import FIXED_KINDS
from rlmath.model.loading.compressed import other_scheme


class Family:
    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    layout: ClassVar[ReleaseLayout | None] = None
    """Of its released checkpoints, unless that is Transformers' own."""
    has_experts: ClassVar[bool] = False
    falls_back: ClassVar[bool] = True
    """Whether what our layers do not implement goes to Transformers, or is refused."""
    rounds_fingerprint: ClassVar[bool] = False
    """Whether a fingerprint reads the routed experts rounded to FP8. Stored adapters depend on it."""
    fp32_weights: ClassVar[tuple[str, ...]] = ()
    """The endings of the names of weights that stay in fp32 in a bf16 model."""
    extra_keys: ClassVar[Mapping[str, list[str]]] = {}
    """Config keys that Transformers' class does not declare, each with those of its own that say the same."""
    extra_lora_targets: ClassVar[tuple[str, ...]] = ()
    """Where its linear attention has other names than `q_proj`, `k_proj`, `v_proj` and `o_proj`."""

    def build_layer(self, body: Any, index: int) -> tuple[Any, MLP | MoE]:
        """The mixer and the feed-forward block that compute with `body.layers[index]`."""
        raise NotImplementedError

    def norm(self, stock: Any) -> Any:
        """What `normalize` takes for one of the norms around a block."""
        return stock

    def default_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """For a config that a recipe builds from `settings`."""
        return {}

    def config_rules(self, config: PreTrainedConfig) -> dict[str, bool]:
        """What a text config must satisfy to be accepted at all, and whether each holds."""
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        return {
            "num_attention_heads must be a multiple of num_key_value_heads": key_heads > 0
            and not heads % key_heads
        }

    def unimplemented(self, config: PreTrainedConfig) -> dict[str, bool]:
        """The options of a text config that our layers cannot compute, and whether each is in use."""
        kinds = set(getattr(config, "layer_types", None) or ())
        rotation = config.rope_parameters.get("rope_type", "default")
        options = {
            f"the activation {config.hidden_act}": config.hidden_act != "silu",
            "sliding windows": bool(kinds - {"linear_attention", "full_attention"}),
            f"{rotation} rotary positions": rotation not in FIXED_KINDS,
            "attention that is not causal": not getattr(config, "is_causal", True),
        }
        if self.has_experts:
            # The grouped matrix product needs rows that are aligned to 16 bytes.
            is_unaligned = bool(config.hidden_size % 8 or config.moe_intermediate_size % 8)
            options["experts whose widths are not multiples of 8"] = is_unaligned
        return options

    def reads_packed(self, scheme: Any) -> bool:
        """Takes a `quantization_config`. If rlmath does not read those weights, Transformers does."""
        return self.has_experts and not (self.falls_back and other_scheme(scheme))

    def repair_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Is shown every tokenizer that is loaded, and corrects the family's own."""


def cache_index(config: PreTrainedConfig, index: int) -> int:
    """A layer's place among those of its kind."""
    return config.layer_types[:index].count(config.layer_types[index])
