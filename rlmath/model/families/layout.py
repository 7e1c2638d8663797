"""How a family's makers name and store its tensors, which is what inference servers read."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig


class ReleaseLayout:
    expert_parts: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "gate_up_proj": ("gate_proj", "up_proj"),
        "down_proj": ("down_proj",),
    }
    """Transformers' stacked tensors, and the matrices that make up one expert of each."""
    stacks_experts: ClassVar[bool] = False
    """Whether the makers store the stacks whole. Packed experts are always stored one by one."""
    splits_convolution: ClassVar[bool] = False
    """Whether queries, keys and values each have their own."""
    stored_in_fp32: ClassVar[tuple[str, ...]] = ()
    has_untrained_parts: ClassVar[bool] = False

    def name(self, name: str, config: PreTrainedConfig) -> str:
        """The makers' name for one of Transformers' tensors."""
        raise NotImplementedError

    def config(self, config: PreTrainedConfig) -> dict[str, Any]:
        """`config.json`, for a model that did not start from one in this layout."""
        return config.to_diff_dict() | {"dtype": "bfloat16"}

    def is_untrained(self, name: str, config: PreTrainedConfig) -> bool:
        """Whether a released tensor belongs to a part that Transformers' causal LM leaves out."""
        return False

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32 if name.endswith(self.stored_in_fp32) else torch.bfloat16

    def parts(self, name: str, tensor: Tensor, config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
        """Views of one of Transformers' tensors under the makers' names, with each expert apart."""
        name = self.name(name, config)
        parent, _, leaf = name.rpartition(".")
        if self.splits_convolution and name.endswith("conv1d.weight"):
            for letter, part in zip("qkv", tensor.chunk(3), strict=True):
                yield name.replace("conv1d", f"{letter}_conv1d"), part
        elif parent.endswith(".experts"):
            matrices = self.expert_parts[leaf]
            for expert, fused in enumerate(tensor):
                for matrix, part in zip(matrices, fused.chunk(len(matrices)), strict=True):
                    yield f"{parent}.{expert}.{matrix}.weight", part
        else:
            yield name, tensor
