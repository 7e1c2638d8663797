"""The parts of a released checkpoint that training leaves alone, such as a vision tower.

Transformers' causal LM does not load them, so each saved model carries them in a file of their own, with
the checkpoint's `config.json`, until an export puts them back.
"""

import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from rlmath.kernels.int4 import from_levels
from rlmath.model.loading.compressed import PACKED, SCALE, SHAPE, levels_from_words
from rlmath.model.loading.configs import with_floats
from rlmath.model.loading.source import ModelSource, find_file, reading, weight_files

FILE_NAME = "untrained.safetensors"
# A server needs them to open a model with a vision tower.
_PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_SET_BY_SAVING = ("architectures", "dtype", "transformers_version", "_name_or_path")


@dataclass(frozen=True)
class Untrained:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    """Mapped from their files, and not yet read."""
    processors: list[str]

    def save(self, folder: Path) -> None:
        save_file(self.tensors, folder / FILE_NAME, {"config": json.dumps(self.config)})
        self.copy_processors(folder)

    def widened(self) -> dict[str, Tensor]:
        """The tensors, with those that a 4-bit checkpoint packed in bf16."""
        tensors = dict(self.tensors)
        for name in [name.removesuffix(PACKED) for name in tensors if name.endswith(f".weight{PACKED}")]:
            tensors[name] = from_levels(
                levels_from_words(tensors.pop(name + PACKED)), tensors.pop(name + SCALE)
            )
            tensors.pop(name + SHAPE, None)
        return tensors

    def copy_processors(self, folder: Path) -> None:
        for file in self.processors:
            shutil.copyfile(file, folder / Path(file).name)


def untrained_parts(source: ModelSource) -> Untrained | None:
    """None for a model that did not start from a checkpoint in its makers' layout."""
    layout, config = source.layout, source.config.get_text_config()
    if not (layout and layout.has_untrained_parts and source.weights):
        return None
    with reading("weights", source.weights):
        processors = [
            file for name in _PROCESSORS if (file := find_file(source.weights, name, source.revision))
        ]
        if carried := find_file(source.weights, FILE_NAME, source.revision):
            with safe_open(carried, "pt") as file:
                released = json.loads(file.metadata()["config"])
            return Untrained(_with_edits(released, config), load_file(carried), processors)
        settings = Path(cached_file(source.weights, "config.json", revision=source.revision))
        tensors: dict[str, Tensor] = {}
        is_released = False
        for shard in weight_files(str(settings.parent)):
            with safe_open(shard, "pt") as file:
                names = file.keys()
                is_released |= layout.name("model.embed_tokens.weight", config) in names
                tensors |= {
                    name: file.get_tensor(name) for name in names if layout.is_untrained(name, config)
                }
        original = with_floats(json.loads(settings.read_bytes()), type(source.config))
    # Neither the code nor the packing comes along.
    kept = {key: value for key, value in original.items() if key not in ("auto_map", "quantization_config")}
    return Untrained(kept, tensors, processors) if is_released else None


def _with_edits(released: dict[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
    """With whatever has since been changed in the saved model's own `config.json`, such as its length."""
    before = AutoConfig.for_model(**copy.deepcopy(released)).get_text_config().to_dict()
    edits = {k: v for k, v in config.to_dict().items() if v != before.get(k) and k not in _SET_BY_SAVING}
    edits |= {alias: edits[key] for alias, key in config.attribute_map.items() if key in edits}
    text = released.get("text_config", released)
    if "rope_parameters" in edits:
        text.pop("rope_scaling", None)
    text.update(edits)
    return released
