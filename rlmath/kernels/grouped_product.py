"""Multiplies each expert's rows by its matrix. `bounds`, [experts + 1], says where each one's rows begin."""

from __future__ import annotations

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.errors import UserError
from rlmath.kernels.backend import tile, tl, triton, use_tensor_cores, use_triton

BLOCK_ROWS, BLOCK_OUT, BLOCK_IN, WARPS, STAGES = 128, 128, 64, 8, 3


def prefers_triton(x: Tensor) -> bool:
    """Outside sm_90 and sm_100, torch waits for the GPU and then multiplies one expert at a time."""
    if not (use_triton(x.device) and x.dtype == torch.bfloat16):
        return False
    if choice := os.environ.get("RLMATH_GROUPED_GEMM"):
        if choice not in ("triton", "torch"):
            raise UserError(
                f"RLMATH_GROUPED_GEMM is {choice!r}. Set it to triton or torch, or leave it unset."
            )
        return choice == "triton"
    return torch.cuda.get_device_capability(x.device)[0] not in (9, 10)


def grouped_product(x: Tensor, matrices: Tensor, bounds: Tensor) -> Tensor:
    """x: [rows, inputs]; matrices: [experts, inputs, outputs]."""
    if use_tensor_cores("Expert training", x):
        if matrices.requires_grad and torch.cuda.get_device_capability(x.device)[0] == 10:
            # There torch gives an expert with no rows a gradient of garbage (pytorch/pytorch#172439).
            matrices, is_idle = matrices.view_as(matrices), bounds.diff()[:, None, None] == 0
            matrices.register_hook(lambda gradient: gradient.masked_fill_(is_idle, 0))
        return F.grouped_mm(x, matrices, offs=bounds[1:].clone())
    groups = x.split(bounds.diff().tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices.unbind(), strict=True)])


def grouped_product_triton(x: Tensor, matrices: Tensor, bounds: Tensor) -> Tensor:
    """The same with no gradient."""
    experts, inputs, outputs = matrices.shape
    result = x.new_empty(len(x), outputs)
    # The host does not know the bounds. At worst, each expert ends in a tile that is nearly empty.
    tiles = len(x) // BLOCK_ROWS + experts
    _grouped_kernel[(tiles * triton.cdiv(outputs, BLOCK_OUT),)](
        x.contiguous(),
        matrices,
        bounds,
        result,
        *matrices.stride(),
        EXPERTS=experts,
        IN=inputs,
        OUT=outputs,
        BLOCK_EXPERTS=tile(experts),
        BLOCK_ROWS=BLOCK_ROWS,
        BLOCK_OUT=BLOCK_OUT,
        BLOCK_IN=BLOCK_IN,
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return result


@triton.jit()
def _grouped_kernel(
    x: tl.tensor,
    matrices: tl.tensor,
    bounds: tl.tensor,
    result: tl.tensor,
    EXPERT_STRIDE: tl.constexpr,
    IN_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> None:
    """Neighbouring programs share their rows, and then their expert, so that both stay in the L2 cache."""
    row_tile, out_tile = (
        tl.program_id(0) // tl.cdiv(OUT, BLOCK_OUT),
        tl.program_id(0) % tl.cdiv(OUT, BLOCK_OUT),
    )
    ids = tl.arange(0, BLOCK_EXPERTS)
    sizes = tl.load(bounds + ids + 1, ids < EXPERTS, other=0) - tl.load(bounds + ids, ids < EXPERTS, other=0)
    tiles = tl.cdiv(sizes, BLOCK_ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    first = tl.load(bounds + expert) + (row_tile - tl.sum(tl.where(is_earlier, tiles, 0))) * BLOCK_ROWS
    rows = first.to(tl.int64) + tl.arange(0, BLOCK_ROWS)[:, None]
    outs = out_tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    is_row, is_out = rows < tl.load(bounds + expert + 1), outs < OUT
    columns = matrices + expert.to(tl.int64) * EXPERT_STRIDE + outs * OUT_STRIDE
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32)
    for offset in range(0, IN, BLOCK_IN):
        ins = offset + tl.arange(0, BLOCK_IN)
        left = tl.load(x + rows * IN + ins[None, :], is_row & (ins[None, :] < IN), other=0.0)
        right = tl.load(columns + ins[:, None] * IN_STRIDE, is_out & (ins[:, None] < IN), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(result + rows * OUT + outs, total, is_row & is_out)
