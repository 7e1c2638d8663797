"""Routed experts that stay in their files, and are read a stack at a time whenever they are used."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from rlmath.kernels.experts import Stored
from rlmath.model.experts.format import ExpertFormat
from rlmath.model.loading.packed_experts import ExpertLoader


@dataclass(frozen=True)
class _ReadWhenUsed(ExpertFormat):
    target: ExpertFormat
    dtype: torch.dtype
    read: Callable[[str], Stored] = field(compare=False)

    def matrices(self, experts: Any, stack: str) -> Stored:
        # The module keeps only shapes, so a copy of it holds the stack for as long as that is used.
        holder = copy.deepcopy(experts, {id(self): self.target})
        self.target.store(holder, stack, self.read(stack), self.dtype)
        return self.target.matrices(holder, stack)


class OnDiskLoader(ExpertLoader):
    """For a few forward passes and an export. Decoding would read all the experts for each token."""

    def fill(self, experts: Any, read: Callable[[str], Stored]) -> None:
        experts.format = _ReadWhenUsed(self.target, self.dtype, read)
