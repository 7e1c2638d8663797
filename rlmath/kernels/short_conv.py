"""KDA's causal depthwise convolution and SiLU over packed sequences, with gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import use_fla
from rlmath.kernels.packing import Packing


def short_conv(x: Tensor, weight: Tensor, packing: Packing) -> Tensor:
    """x is [tokens, channels] and weight is [channels, width]."""
    if use_fla(x):
        from fla.modules.causal_conv1d import causal_conv1d

        y, _ = causal_conv1d(
            x[None],
            weight.float(),
            activation="silu",
            cu_seqlens=packing.offsets,
            cu_seqlens_cpu=packing.cpu_offsets,
        )
        return y.squeeze(0)
    taps = weight.float().T.contiguous()
    y = x * taps[-1]
    for lag in range(1, len(taps)):
        earlier = x.roll(lag, 0) * (packing.position >= lag)[:, None]
        y = torch.addcmul(y, earlier, taps[-1 - lag])
    return F.silu(y).to(x.dtype)
