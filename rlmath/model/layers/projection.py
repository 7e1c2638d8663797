"""Linear layers and their adapters, as few matrix products as possible."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor

# Fusing copies the weights to save a launch, which is no gain beside reading this many of them.
MOST_FUSED_WEIGHTS = 45_000_000


class Projection:
    """Layers that read the same input, side by side, with the weights that they have now."""

    def __init__(self, dtype: torch.dtype, *layers: Any) -> None:
        self.widths = [len(layer.weight) for layer in layers]
        self.weight = _join([layer.weight for layer in layers]).to(dtype)
        self.bias = self.down = self.up = None
        if any(layer.bias is not None for layer in layers):
            biases = [x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers]
            self.bias = _join([bias.to(dtype) for bias in biases])
        downs, ups, before = [], [], 0
        for layer, width in zip(layers, self.widths, strict=True):
            for down, up in low_rank_updates(layer):
                after = len(self.weight) - before - width
                downs.append(down)
                ups.append(F.pad(up, (0, 0, before, after)) if before or after else up)
            before += width
        if downs:
            self.down, self.up = _join(downs).to(dtype), _join(ups, dim=1).to(dtype)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.weight, self.bias, self.down, self.up) if tensor is not None]

    def __call__(self, x: Tensor) -> Tensor:
        if self.down is None or self.up is None:
            return F.linear(x, self.weight, self.bias)
        # Added before the product is rounded to bf16. Afterwards, a small update would round to nothing.
        return F.linear(F.linear(x, self.down), self.up, self.bias).addmm_(x, self.weight.T)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        return self(x).split(self.widths, dim=1)


class Apart:
    """Stands for a `Projection` of several layers, and multiplies by each where it is."""

    def __init__(self, parts: list[Projection]) -> None:
        self.parts, self.widths = parts, [len(part.weight) for part in parts]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat(self.split(x), dim=1)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(part(x) for part in self.parts)


class StepWeights:
    """Weights in the form that a decoding step reads. They are refreshed in place, as a CUDA graph needs."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._copies: list[tuple[list[Tensor], Callable[[], list[Tensor]]]] = []

    @property
    def tensors(self) -> list[Tensor]:
        """Those that needed no change are the network's own."""
        return [tensor for tensors, _ in self._copies for tensor in tensors]

    def fuse(self, *layers: Any) -> Projection | Apart:
        if len(layers) > 1 and sum(layer.weight.numel() for layer in layers) > MOST_FUSED_WEIGHTS:
            return Apart([self.projection(layer) for layer in layers])
        return self.projection(*layers)

    def projection(self, *layers: Any) -> Projection:
        fused, make = Projection(self.dtype, *layers), partial(Projection, self.dtype, *layers)
        self._copies.append((fused.tensors, lambda: make().tensors))
        return fused

    def derive(self, compute: Callable[[], Tensor]) -> Tensor:
        tensor = compute()
        self._copies.append(([tensor], lambda: [compute()]))
        return tensor

    def refresh(self) -> None:
        for tensors, compute in self._copies:
            for old, new in zip(tensors, compute(), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def project(x: Tensor, layer: Any) -> Tensor:
    return Projection(x.dtype, layer)(x)


def project_each(x: Tensor, *groups: Sequence[Any]) -> tuple[Tensor, ...]:
    """An output for each group of layers, which lie side by side in it."""
    parts = [Projection(x.dtype, *layers) for layers in groups]
    adapted = [part for part in parts if part.down is not None]
    is_frozen = not any(t is not None and t.requires_grad for part in parts for t in (part.weight, part.bias))
    if not (adapted and is_frozen):
        return tuple(part(x) for part in parts)
    downs = _join([part.down for part in adapted if part.down is not None])
    return _FromOneInput.apply(x, downs, *(t for part in parts for t in (part.weight, part.bias, part.up)))


class _FromOneInput(torch.autograd.Function):
    """Frozen layers with adapters. Autograd would write each one's part of the input's gradient, and add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, downs: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        weights, biases, ups = layers[0::3], layers[1::3], layers[2::3]
        narrow = F.linear(x, downs)
        ctx.save_for_backward(x, downs, narrow, *weights, *ups)
        return tuple(
            F.linear(x, weight, bias) if up is None else F.linear(part, up, bias).addmm_(x, weight.T)
            for weight, bias, up, part in zip(weights, biases, ups, _by_adapter(narrow, ups), strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, downs, narrow, *layers = ctx.saved_tensors
        weights, ups = layers[: len(grads)], layers[len(grads) :]
        grad_narrow = _join([grad @ up for grad, up in zip(grads, ups, strict=True) if up is not None], 1)
        grad_x, grad_layers = grad_narrow @ downs, []
        for grad, weight, up, part in zip(grads, weights, ups, _by_adapter(narrow, ups), strict=True):
            grad_x.addmm_(grad, weight)
            grad_layers += [None, None, None if up is None else grad.T @ part]
        return grad_x, grad_narrow.T @ x, *grad_layers


def _by_adapter(narrow: Tensor, ups: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return narrow.split([0 if up is None else up.shape[1] for up in ups], dim=1)


def low_rank_updates(layer: Any) -> list[tuple[Tensor, Tensor]]:
    """The pairs (down, up) for which the layer acts as `layer.weight + sum(up @ down)`."""
    if not isinstance(layer, LoraLayer) or layer.disable_adapters:
        return []
    return [
        (layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name])
        for name in layer.active_adapters
    ]


def _join(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
