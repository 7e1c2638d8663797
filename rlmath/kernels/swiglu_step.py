"""A dense layer's activation in a decoding step, silu(gate) * up."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton


def swiglu_step(gate: Tensor, up: Tensor) -> Tensor:
    """Each is [rows, inner], and may be some columns of a wider matrix."""
    return (swiglu_step_triton if use_triton(gate.device) else swiglu_step_torch)(gate, up)


def swiglu_step_torch(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu_step_triton(gate: Tensor, up: Tensor) -> Tensor:
    rows, inner = gate.shape
    output, block = gate.new_empty(rows, inner), min(1024, tile(inner))
    _swiglu_kernel[(rows, triton.cdiv(inner, block))](
        gate, up, gate.stride(0), up.stride(0), output, INNER=inner, BLOCK=block
    )
    return output


@triton.jit()
def _swiglu_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    output: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + column, column < INNER, other=0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, column < INNER, other=0.0)
    # Rounded here as in the packed pass, so that the sampler and the learner agree more closely.
    opened = (gate * tl.sigmoid(gate)).to(up.dtype).to(tl.float32)
    tl.store(output + row * INNER + column, opened * up, column < INNER)
