"""compressed-tensors' `pack-quantized` layout, in which 4-bit checkpoints are published and served."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rlmath.errors import UserError, printable
from rlmath.kernels.int4 import GROUP

# In place of a matrix's `weight`, a checkpoint has these.
PACKED, SCALE, SHAPE = "_packed", "_scale", "_shape"
_METHOD = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}


def quantization_config(unpacked: Iterable[str]) -> dict[str, Any]:
    """Says that the routed experts are packed, but for any among the tensors named in `unpacked`."""
    layers = sorted({name.partition(".mlp.")[0] for name in unpacked if ".mlp.experts." in name})
    return _METHOD | {
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
        # The first is all but the routed experts, under whichever names a server gives the layers.
        "ignore": [r"re:^(?!.*\.experts\b).*", *(rf"re:.*{re.escape(layer)}\..*" for layer in layers)],
    }


def check_scheme(settings: Any, path: str) -> None:
    """Takes a `quantization_config`. Weights of any other scheme would load as nonsense, or not at all."""
    if difference := other_scheme(settings):
        raise UserError(
            f"{path} is quantized with {printable(difference)}. rlmath reads only compressed-tensors' "
            f"pack-quantized 4-bit integer weights, symmetric and in groups of {GROUP}. "
            "Name the unquantized model, whose experts model.experts=int4 or --experts int4 can pack."
        )


def other_scheme(settings: dict[str, Any]) -> str | None:
    """What sets a `quantization_config` apart from the one that rlmath reads, if anything does."""
    for key, value in _METHOD.items():
        if settings.get(key) != value:
            return f"{key}={settings.get(key)}"
    for key in ("kv_cache_scheme", "transform_config"):
        if settings.get(key):
            return f"a {key}"
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"the sparse format {sparse}"
    for name, group in settings["config_groups"].items():
        if not isinstance(group, dict):
            return f"the preset {name}"
        weights = {"type": "int", "symmetric": True} | (group.get("weights") or {})
        weights["strategy"] = weights.get("strategy") or "group"
        if others := [f"{key}={weights.get(key)}" for key in _WEIGHTS if weights.get(key) != _WEIGHTS[key]]:
            return ", ".join(others)
        # These put a group's columns apart from each other.
        if weights.get("actorder") in ("group", "dynamic", True):
            return f"actorder={weights['actorder']}"
        for key in ("input_activations", "output_activations"):
            if group.get(key):
                return f"quantized {key}"
    return None


def levels_from_words(words: Tensor) -> Tensor:
    """An int32 holds eight neighbouring levels, the first in its lowest bits."""
    pairs = words.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).char()


def words_from_levels(levels: Tensor) -> Tensor:
    first, second = levels.byte().unflatten(-1, (-1, 2)).unbind(-1)
    return (first | second << 4).contiguous().view(torch.int32)
