"""Gives a Transformers model its weights: loaded, or drawn from a seed."""

import copy
import functools
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from rlmath.errors import UserError
from rlmath.kernels.fp8 import Matrices
from rlmath.model.experts.format import STACKS
from rlmath.model.loading.packed_experts import ExpertLoader, without_experts
from rlmath.model.loading.released import tensors_in
from rlmath.model.loading.source import ModelSource, reading, weight_files

# Up to this size, random weights are drawn on the CPU, so that a seed means the same on every machine.
PORTABLE_PARAMETERS = 10**9


def _from_config(config: PreTrainedConfig, dtype: torch.dtype, device: torch.device | str) -> PreTrainedModel:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model's shapes, in no memory."""
    try:
        return _from_config(config, torch.float32, "meta")
    except ValueError as error:
        raise UserError(
            f"A '{config.model_type}' config does not describe a causal language model."
        ) from error


def _config_to_build(source: ModelSource) -> PreTrainedConfig:
    """A family's checkpoint may wrap its text model's config in one that has a vision tower too."""
    return source.config.get_text_config() if source.family else source.config


def stored_dtype(source: ModelSource) -> torch.dtype:
    """One that rounds no weight. Loaded in it on the CPU, most of them stay mapped from their files."""
    if (weights := source.weights) is None:
        return torch.float32
    family, kinds = source.family, set()
    # `materialize` reads these again, as they are.
    read_again = family.fp32_weights if family and family.layout else ()
    with reading("weights", weights):
        for path in weight_files(weights, source.revision):
            with safe_open(path, "pt") as file:
                kinds |= {
                    file.get_slice(name).get_dtype()
                    for name in file.offset_keys()
                    if not name.endswith(read_again)
                }
    floats = {kind for kind in kinds if "F" in kind}
    return torch.bfloat16 if floats == {"BF16"} else torch.float16 if floats == {"F16"} else torch.float32


def materialize(
    source: ModelSource, dtype: torch.dtype, device: torch.device, experts: ExpertLoader | None = None
) -> PreTrainedModel:
    """With `experts`, Transformers loads everything but the routed experts."""
    if experts is None and (source.experts.is_packed or (source.weights and source.saved_experts.is_packed)):
        experts = ExpertLoader(source.experts, dtype, device)
    if source.weights is None:
        return _draw(source, dtype, device, experts)
    loader = without_experts(type(skeleton(source.config))) if experts else AutoModelForCausalLM
    config = _config_to_build(source)
    with reading("weights", source.weights):
        model, report = loader.from_pretrained(
            source.weights,
            revision=source.revision,
            config=copy.deepcopy(config),
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=False,
            # On a GPU, Transformers would otherwise download kernels from the hub and run them.
            use_kernels=False,
            output_loading_info=True,
            # Its own refusal would not name the tensor.
            ignore_mismatched_sizes=True,
        )
    if mismatched := report["mismatched_keys"]:
        name, found, expected = min(mismatched)
        raise UserError(
            f"The weights of {source.weights} do not fit its config.json: "
            f"{name} has the shape {list(found)}, not {list(expected)}."
        )
    missing = set(report["missing_keys"])
    folder = Path(cached_file(source.weights, "config.json", revision=source.revision)).parent
    if (family := source.family) and family.layout and (experts or weight_files(str(folder))):
        with reading("weights", source.weights):
            read = tensors_in(folder, family.layout, config, device)
            for name, parameter in model.named_parameters():
                is_exact = name.endswith(family.fp32_weights)
                # Only routed experts can stay packed. Any other matrix that is saved so is widened.
                if name in missing and read.is_packed(name, parameter):
                    parameter.data = read.tensor(name, parameter).to(torch.float32 if is_exact else dtype)
                    missing.remove(name)
                # Transformers rounds some of these on the way in.
                elif name not in missing and is_exact and parameter.dtype != torch.float32:
                    parameter.data = read.tensor(name, parameter).float()
            if experts and not missing:
                experts.add_experts(
                    model, skeleton(source.config), replace(read, device=experts.device).stack
                )
    if missing:
        raise UserError(
            f"{source.weights} lacks {len(missing)} of the model's tensors, such as {min(missing)}."
        )
    return model


def _draw(
    source: ModelSource, dtype: torch.dtype, device: torch.device, experts: ExpertLoader | None
) -> PreTrainedModel:
    config = _config_to_build(source)
    torch.manual_seed(source.seed)
    shapes = skeleton(config)
    portable = shapes.num_parameters() <= PORTABLE_PARAMETERS
    if portable:
        model = _from_config(config, torch.float32, "cpu")
    elif experts:
        with torch.device("meta"):
            model = without_experts(type(shapes))(copy.deepcopy(config))
        model.to_empty(device=device).initialize_weights()
        model.tie_weights()
        model.config.dtype = dtype
    else:
        model = _from_config(config, dtype, device)
    in_fp32 = source.family.fp32_weights if source.family else ()
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if name.endswith(in_fp32) else dtype)
    if experts:
        drawn = model.state_dict()

        @functools.lru_cache(maxsize=len(STACKS))
        def stack(name: str, shape: torch.Size) -> torch.Tensor:
            """Whole, so that a seed draws the same for any number of processes."""
            if portable:
                return drawn[name]
            return torch.empty(shape, dtype=dtype, device=device).normal_(std=config.initializer_range)

        experts.add_experts(
            model,
            shapes,
            lambda name, like, rows: Matrices(stack(name, like.shape)[rows].to(device, copy=True)),
        )
    return model.to(device)
