"""Gives a model its experts a stack at a time, where they are or become packed, or are split."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlmath.kernels.experts import Stored
from rlmath.model.experts import routed_experts
from rlmath.model.experts.format import STACKS, ExpertFormat, stack_shape
from rlmath.model.experts.split import SplitExperts
from rlmath.model.loading.fingerprint import keep_sample
from rlmath.parallel.peers import Peers

StackReader = Callable[[str, Tensor, slice], Stored]
"""From a stack's name in the model, a tensor of its shape, and some of its experts, to their weights."""


def without_experts(stock_class: Any) -> type[PreTrainedModel]:
    """A class that loads or draws everything else. Build it on the meta device."""

    class WithoutExperts(stock_class):
        # Transformers renames a checkpoint's tensors only for a class that it takes for its own.
        __module__ = stock_class.__module__
        _keys_to_ignore_on_load_unexpected = (
            r"\.experts\.",
            *(stock_class._keys_to_ignore_on_load_unexpected or ()),
        )

        def __init__(self, config: object) -> None:
            super().__init__(config)
            for name in routed_experts(self):
                self.set_submodule(name, nn.Identity())

    return WithoutExperts


@dataclass(frozen=True)
class ExpertLoader:
    target: ExpertFormat
    dtype: torch.dtype
    device: torch.device
    peers: Peers | None = None
    """If given, only this process's share of the experts is read."""

    def add_experts(self, model: PreTrainedModel, shapes: PreTrainedModel, read: StackReader) -> None:
        """`shapes` is the whole model on the meta device."""
        for name, stock in routed_experts(shapes).items():
            experts = SplitExperts(stock, self.peers) if self.peers else stock
            held = self.peers.share(stock.num_experts) if self.peers else range(stock.num_experts)
            experts.config, stacks = model.config, partial(_read_stack, read, name, stock)
            for stack in STACKS:
                keep_sample(experts, stack, stacks(slice(-1, None), stack))
            self.fill(experts, partial(stacks, slice(held.start, held.stop)))
            model.set_submodule(name, experts)
        model.__class__ = type(shapes)

    def fill(self, experts: Any, read: Callable[[str], Stored]) -> None:
        experts.format = self.target
        for stack in STACKS:
            self.target.store(experts, stack, read(stack), self.dtype)


def _read_stack(read: StackReader, name: str, stock: Any, some: slice, stack: str) -> Stored:
    return read(f"{name}.{stack}", torch.empty(stack_shape(stock, stack), device="meta"), some)
