"""KDA, GDN and Mamba2, with equal states and nearly equal numbers of parameters."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmath.kernels.forget_gate import forget_gate_torch
from rlmath.kernels.packing import Packing
from rlmath.kernels.rms_norm import rms_norm_torch
from rlmath.kernels.short_conv import short_conv
from rlmath.probes.fusion import fused
from rlmath.probes.scans import additive_scan, delta_scan

EPSILON = 1e-5
CONV_WIDTH = 4


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _low_rank(width: int, rank: int) -> nn.Module:
    return nn.Sequential(linear(width, rank), linear(rank, width))


class _Convolved(nn.Module):
    """A projection, a causal depthwise convolution and SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.projection = linear(width, width)
        self.taps = nn.Parameter(torch.empty(width, CONV_WIDTH).uniform_(-1, 1) * CONV_WIDTH**-0.5)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        return short_conv(self.projection(x), self.taps, packing)


class _Mixer(nn.Module):
    """What the three share. In Mamba2's terms q, k and v are C, B and x."""

    def __init__(self, heads: int, dim: int, decays: int) -> None:
        super().__init__()
        self.heads, self.dim, self.width = heads, dim, heads * dim
        self.qkv = nn.ModuleList(_Convolved(self.width) for _ in range(3))
        self.out = linear(self.width, self.width)
        # The ranges are Mamba2's, which GDN and KDA took over.
        self.log_rate = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        interval = torch.empty(decays).uniform_(math.log(1e-3), math.log(1e-1)).exp()
        self.interval_bias = nn.Parameter(interval.expm1().log())

    def _vectors(self, x: Tensor, packing: Packing) -> list[Tensor]:
        return [layer(x, packing).unflatten(1, (self.heads, self.dim)) for layer in self.qkv]


class DeltaMixer(_Mixer):
    """KDA with a decay for each key channel, and GDN with one for each head."""

    def __init__(self, heads: int, dim: int, per_channel: bool) -> None:
        super().__init__(heads, dim, heads * dim if per_channel else heads)
        self.strength = linear(self.width, heads)
        # KDA's two gates together, GDN's one and Mamba2's one each cost width² parameters.
        rank = self.width // (4 if per_channel else 2)
        self.forget = _low_rank(self.width, rank) if per_channel else linear(self.width, heads)
        self.gate = _low_rank(self.width, rank)
        self.norm_weight = nn.Parameter(torch.ones(dim))

    @fused
    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        q, k, v = self._vectors(x, packing)
        forget, bias = self.forget(x).unflatten(1, (self.heads, -1)), self.interval_bias.view(self.heads, -1)
        log_decay = forget_gate_torch(forget, bias, self.log_rate.exp()[:, None])
        recalled = delta_scan(q, k, v, log_decay, self.strength(x).float().sigmoid(), packing)
        gated = rms_norm_torch(recalled, self.norm_weight, self.gate(x).view_as(v), EPSILON, v.dtype)
        return self.out(gated.flatten(1))


class Mamba2Mixer(_Mixer):
    """Each head is its own group, with a state of dim by dim."""

    def __init__(self, heads: int, dim: int) -> None:
        super().__init__(heads, dim, heads)
        self.forget = linear(self.width, heads)
        self.gate = linear(self.width, self.width)
        self.skip = nn.Parameter(torch.ones(heads, 1))
        self.norm_weight = nn.Parameter(torch.ones(heads, dim))

    @fused
    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        q, k, v = self._vectors(x, packing)
        interval = F.softplus(self.forget(x) + self.interval_bias)[..., None]
        log_decay = -self.log_rate.exp()[:, None] * interval
        recalled = additive_scan(q, k, v * interval.to(v.dtype), log_decay, packing)
        gated = torch.addcmul(recalled, self.skip, v) * F.silu(self.gate(x)).view_as(v)
        return self.out((F.rms_norm(gated, [self.dim], eps=EPSILON) * self.norm_weight).flatten(1))


MIXER_LAYERS: dict[str, Callable[[int, int], nn.Module]] = {
    "kda": partial(DeltaMixer, per_channel=True),
    "gdn": partial(DeltaMixer, per_channel=False),
    "mamba2": Mamba2Mixer,
}
