"""Reads and writes a model in the layout in which its family was released."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlmath.kernels.experts import Stored
from rlmath.kernels.fp8 import Matrices
from rlmath.kernels.int4 import GROUP, Int4Matrices, from_levels
from rlmath.model.experts import format_of, routed_experts
from rlmath.model.experts.format import few_at_a_time, stack_shape
from rlmath.model.families.layout import ReleaseLayout
from rlmath.model.loading import compressed
from rlmath.model.loading.compressed import PACKED, SCALE, SHAPE
from rlmath.model.loading.source import weight_files
from rlmath.model.loading.untrained import Untrained
from rlmath.parallel.saving import SHARD_BYTES, write_index

ALL = slice(None)


@dataclass(frozen=True)
class TensorReader:
    """Reads by Transformers' name and a tensor of the right shape, from either layout, packed or not."""

    holders: dict[str, Any]
    layout: ReleaseLayout
    config: PreTrainedConfig
    device: torch.device

    def tensor(self, name: str, like: Tensor, rows: slice = ALL) -> Tensor:
        """Of a stack of experts, `rows` may choose some, and the others are not read."""
        for whole in (name, self.layout.name(name, self.config)):
            if whole in self.holders:
                return self._stored(whole, like.shape, rows)
        return torch.cat([self._wide(*part) for part in self._parts(name, like, rows)]).view(like[rows].shape)

    def stack(self, name: str, like: Tensor, rows: slice = ALL) -> Stored:
        """Experts that are saved in 4 bits stay so, with the very levels and scales that they have."""
        if not self.is_packed(name, like):
            return Matrices(self.tensor(name, like, rows))
        parts, like, packed = self._parts(name, like, rows), like[rows], []
        each = len(parts) // len(like)
        for some in few_at_a_time(len(like)):
            read = [self._levels(*part) for part in parts[each * some.start : each * some.stop]]
            levels, scales = (
                torch.cat(kind).unflatten(0, (-1, like.shape[1])) for kind in zip(*read, strict=True)
            )
            packed.append(Int4Matrices.pack(levels, scales))
        return Int4Matrices.join(packed)

    def is_packed(self, name: str, like: Tensor) -> bool:
        return all(part + PACKED in self.holders for part, _ in self._parts(name, like))

    def _parts(self, name: str, like: Tensor, rows: slice = ALL) -> list[tuple[str, Tensor]]:
        parts = list(self.layout.parts(name, like, self.config))
        if rows == ALL:
            return parts
        each, chosen = len(parts) // len(like), range(len(like))[rows]
        return parts[each * chosen.start : each * chosen.stop]

    def _wide(self, name: str, like: Tensor) -> Tensor:
        if name + PACKED in self.holders:
            return from_levels(*self._levels(name, like))
        return self._stored(name, like.shape)

    def _levels(self, name: str, like: Tensor) -> tuple[Tensor, Tensor]:
        outputs, inputs = like.shape
        levels = compressed.levels_from_words(self._stored(name + PACKED, (outputs, inputs // 8)))
        return levels, self._stored(name + SCALE, (outputs, inputs // GROUP))

    def _stored(self, name: str, shape: tuple[int, ...], rows: slice = ALL) -> Tensor:
        if name not in self.holders:
            raise ValueError(f"its safetensors files lack {name}.")
        tensor = self.holders[name].get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, not {list(shape)}.")
        return tensor[rows].to(self.device)


def tensors_in(
    folder: Path, layout: ReleaseLayout, config: PreTrainedConfig, device: torch.device
) -> TensorReader:
    """The files stay mapped for as long as the reader lives."""
    files = [safe_open(file, "pt") for file in weight_files(str(folder))]
    holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
    return TensorReader(holders, layout, config, device)


def write_released(
    model: PreTrainedModel,
    layout: ReleaseLayout,
    folder: Path,
    keep_int4: bool = False,
    untrained: Untrained | None = None,
) -> None:
    """Only one shard at a time is copied to the host. Experts are widened, unless their 4 bits are kept."""
    config = untrained.config if untrained else layout.config(model.config)
    config = config | {"architectures": config.get("architectures") or [type(model).__name__]}
    others = untrained.widened() if untrained else {}
    if keep_int4:
        config["quantization_config"] = compressed.quantization_config(unpacked=others)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
    model.generation_config.save_pretrained(folder)
    shapes = dict(_shapes(model, layout, keep_int4)) | others
    plan = split_torch_state_dict_into_shards(shapes, max_shard_size=SHARD_BYTES)
    shards: dict[str, dict[str, Tensor]] = {file: {} for file in plan.filename_to_tensors}
    for name, tensor in chain(_values(model, layout, keep_int4), others.items()):
        file = plan.tensor_to_filename[name]
        shards[file][name] = tensor.to("cpu", shapes[name].dtype, copy=True).contiguous()
        if len(shards[file]) == len(plan.filename_to_tensors[file]):
            save_file(shards.pop(file), folder / file, {"format": "pt"})
    write_index(plan, folder, "model")


def _stored_tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor, Any]]:
    """Each with the module of routed experts that it belongs to, or None. A tied head is left out."""
    experts = routed_experts(model)
    for name, tensor in model.state_dict().items():
        if name not in model.all_tied_weights_keys:
            yield name, tensor, experts.get(name.rpartition(".")[0])


def _split(
    model: PreTrainedModel, layout: ReleaseLayout, keep_int4: bool, name: str, whole: Tensor
) -> list[tuple[str, Tensor]]:
    if ".experts." in name and layout.stacks_experts and not keep_int4:
        return [(layout.name(name, model.config), whole.detach())]
    return list(layout.parts(name, whole.detach(), model.config))


def _shapes(model: PreTrainedModel, layout: ReleaseLayout, keep_int4: bool) -> Iterator[tuple[str, Tensor]]:
    empty = partial(torch.empty, device="meta")
    for name, tensor, experts in _stored_tensors(model):
        whole = empty(stack_shape(experts, name.rpartition(".")[2]) if experts else tensor.shape)
        for part, like in _split(model, layout, keep_int4, name, whole):
            if keep_int4 and experts:
                outputs, inputs = like.shape
                yield part + PACKED, empty(outputs, inputs // 8, dtype=torch.int32)
                yield part + SCALE, empty(outputs, inputs // GROUP, dtype=torch.bfloat16)
                yield part + SHAPE, empty(2, dtype=torch.int64)
            else:
                yield part, empty(like.shape, dtype=layout.dtype(part))


def _values(model: PreTrainedModel, layout: ReleaseLayout, keep_int4: bool) -> Iterator[tuple[str, Tensor]]:
    for name, tensor, experts in _stored_tensors(model):
        split = partial(_split, model, layout, keep_int4, name)
        stored = format_of(experts).matrices(experts, name.rpartition(".")[2]) if experts else None
        if keep_int4 and isinstance(stored, Int4Matrices):
            for (part, levels), (_, scale) in zip(*map(split, stored.unpack()), strict=True):
                yield part + PACKED, compressed.words_from_levels(levels)
                yield part + SCALE, scale
                yield part + SHAPE, torch.tensor(levels.shape)
        else:
            yield from split(tensor if stored is None else stored.widened(torch.bfloat16))
