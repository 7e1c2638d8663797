"""Causal attention over packed sequences, with gradients and no dense mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlmath.kernels.backend import use_tensor_cores
from rlmath.kernels.packing import Packing

# From Hopper on, cuDNN is up to twice as fast as torch's packed kernel. But it takes one sequence at a time,
# and for shorter ones the host needs longer to launch it than the GPU does to run it.
LEAST_TOKENS_ALONE = 1536
# torch declines cuDNN when asked to be deterministic. The last choice is quadratic in memory, and for a CPU.
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, packing: Packing) -> Tensor:
    """Takes and returns [tokens, heads, dim]. Neighbouring query heads may share their key and value."""
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    is_fast = use_tensor_cores("Training attention", q)
    if is_fast and _suits_cudnn(q, v, packing):
        return attend_one_by_one(q, k, v, scale, packing)
    # The fused kernels want one head size, and on a GPU a multiple of 8. Zero columns change nothing.
    value_dim, dim = v.shape[-1], max(q.shape[-1], v.shape[-1])
    dim += -dim % 8 if q.is_cuda else 0
    q, k, v = (x if x.shape[-1] == dim else F.pad(x, (0, dim - x.shape[-1])) for x in (q, k, v))
    if is_fast:
        from torch.nn.attention.varlen import varlen_attn

        offsets, longest = packing.offsets, packing.longest
        output = varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=(-1, 0))
        assert isinstance(output, Tensor)
    else:
        # Padding is on the right, where causality already hides it.
        q, k, v = (packing.pad(x).transpose(1, 2) for x in (q, k, v))
        padded = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        output = packing.unpad(padded.transpose(1, 2))
    return output[..., :value_dim]


def _suits_cudnn(q: Tensor, v: Tensor, packing: Packing) -> bool:
    is_long = len(q) >= LEAST_TOKENS_ALONE * packing.count
    is_usual = (q.shape[-1], v.shape[-1]) in ((64, 64), (128, 128), (192, 128))
    return is_long and is_usual and torch.cuda.get_device_capability(q.device)[0] in (9, 10)


def attend_one_by_one(q: Tensor, k: Tensor, v: Tensor, scale: float, packing: Packing) -> Tensor:
    lengths, outputs = packing.cpu_offsets.diff().tolist(), []
    with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
        for length, *parts in zip(lengths, *(_Windows.apply(x, lengths) for x in (q, k, v)), strict=True):
            q, k, v = (part[None].transpose(1, 2) for part in parts)
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
            outputs.append(output.transpose(1, 2).squeeze(0)[:length])
    return torch.cat(outputs)


def planned_length(length: int) -> int:
    """cuDNN plans anew for each length, which is slow. So it sees at most eight for each doubling."""
    return length + -length % max(256, 1 << max(0, length.bit_length() - 4))


class _Windows(torch.autograd.Function):
    """Each sequence at its planned length. The next tokens make up the rest, since causality hides them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
        ctx.lengths, windows = lengths, []
        for length in lengths:
            window = x[: planned_length(length)]
            if len(window) < planned_length(length):
                # cuDNN would plan anew for other strides too.
                window = x.new_empty_strided((planned_length(length), *x.shape[1:]), x.stride())
                window[: len(x)], window[len(x) :] = x, 0
            windows.append(window)
            x = x[length:]
        return tuple(windows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return torch.cat([grad[:length] for grad, length in zip(grads, ctx.lengths, strict=True)]), None
