"""LoRA through PEFT. Adapters are fp32 and never merged, since a small update vanishes in a bf16 weight."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlmath.errors import UserError, did_you_mean
from rlmath.model.families import family_named
from rlmath.recipe.schema import LoraSpec

ATTENTION_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj")


def add_adapter(model: PreTrainedModel, spec: LoraSpec) -> PeftModel:
    """Changes `model` in place. The returned wrapper is what saves the adapter."""
    layers, targets = _linear_layers(model), spec.targets or default_targets(model)
    for target in targets:
        if not _is_among(target, layers):
            choices = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(
                f"model.lora.targets: '{target}' cannot take an adapter.{did_you_mean(target, choices)} "
                f"The choices are {', '.join(choices)}; routed experts and the output head stay frozen."
            )
    config = LoraConfig(r=spec.rank, lora_alpha=spec.alpha, target_modules=targets, task_type="CAUSAL_LM")
    return _leave_casts_to_autocast(get_peft_model(model, config))


def default_targets(model: PreTrainedModel) -> list[str]:
    family, layers = family_named(model.config.model_type), _linear_layers(model)
    if family is None:
        return list(ATTENTION_LAYERS)
    return [name for name in (*ATTENTION_LAYERS, *family.extra_lora_targets) if _is_among(name, layers)]


def _linear_layers(model: PreTrainedModel) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    ]


def _is_among(target: str, layers: list[str]) -> bool:
    return any(name.endswith(f".{target}") for name in layers)


def load_adapter(model: PreTrainedModel, folder: Path) -> PeftModel:
    return _leave_casts_to_autocast(PeftModel.from_pretrained(model, str(folder), is_trainable=True))


def take_off(adapter: PeftModel) -> dict[str, Callable[[], Tensor]]:
    """Leaves the bare model. Returns, for each weight's name, a function for what merging would add to it."""
    updates: dict[str, Callable[[], Tensor]] = {
        f"{name}.weight": partial(layer.get_delta_weight, adapter.active_adapter)
        for name, layer in adapter.get_base_model().named_modules()
        if isinstance(layer, LoraLayer)
    }
    adapter.unload()
    return updates


def _leave_casts_to_autocast(model: PeftModel) -> PeftModel:
    # PEFT would widen each bf16 input to fp32, only for autocast to narrow it again.
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False
    return model
