"""Routed SwiGLU experts: grouped GEMMs for training, and a Triton kernel for decoding.

Both take x [tokens, hidden]; chosen experts and their weights, each [tokens, active]; gate_up
[experts, 2 * inner, hidden]; and down [experts, hidden, inner].
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_tensor_cores, use_triton


def _group_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Orders the (token, choice) pairs by expert, and finds the groups' bounds, with no host sync."""
    ids, order = chosen.flatten().int().sort(stable=True)
    every_id = torch.arange(experts + 1, device=ids.device, dtype=ids.dtype)
    return order, torch.searchsorted(ids, every_id, out_int32=True)


def _grouped_linear(x: Tensor, weight: Tensor, bounds: Tensor) -> Tensor:
    weight = weight.to(x.dtype)
    if use_tensor_cores("Expert training", x):
        return F.grouped_mm(x, weight.mT, offs=bounds[1:].clone())
    groups = x.split(bounds.diff().tolist())
    return torch.cat([F.linear(group, matrix) for group, matrix in zip(groups, weight.unbind(), strict=True)])


def apply_experts(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    order, bounds = _group_by_expert(chosen, len(down))
    # Repeating and then permuting keeps the backward pass free of colliding, order-dependent additions.
    grouped = x.repeat_interleave(chosen.shape[1], dim=0).index_select(0, order)
    gate, up = _grouped_linear(grouped, gate_up, bounds).chunk(2, dim=-1)
    hidden = (F.silu(gate) * up * weights.flatten()[order, None]).to(x.dtype)
    outputs = _grouped_linear(hidden, down, bounds).index_select(0, order.argsort())
    return outputs.unflatten(0, chosen.shape).sum(1, dtype=x.dtype)


def experts_step(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    step = experts_step_triton if use_triton(x.device) else apply_experts
    return step(x, chosen, weights, gate_up, down)


def experts_step_triton(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    experts, hidden_size, inner = down.shape
    order, bounds = _group_by_expert(chosen, experts)

    def project(inputs: Tensor, matrices: Tensor, outputs: int, gated: bool) -> Tensor:
        result = x.new_empty(chosen.numel(), outputs)
        block_out = min(64, tile(outputs))
        _project_kernel[(triton.cdiv(outputs, block_out), experts)](
            inputs.contiguous(),
            matrices,
            weights.contiguous(),
            order,
            bounds,
            result,
            IN=inputs.shape[1],
            OUT=outputs,
            ACTIVE=chosen.shape[1],
            GATED=gated,
            # Two matrices in flight get half the tile each, to fit the shared memory of smaller cards.
            BLOCK_IN=min((128 if gated else 256) // x.element_size(), tile(inputs.shape[1])),
            BLOCK_OUT=block_out,
            BLOCK_PAIRS=16,
            num_stages=4,
        )
        return result

    hidden = project(x, gate_up, inner, gated=True)
    return project(hidden, down, hidden_size, gated=False).unflatten(0, chosen.shape).sum(1, dtype=x.dtype)


@triton.jit()
def _project_kernel(
    inputs: tl.tensor,
    matrices: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    result: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ACTIVE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Streams BLOCK_OUT rows of one expert's matrix past the pairs that chose it.

    GATED reads a token's input and writes the pair's weighted SwiGLU; otherwise both sides are the pair's.
    """
    expert = tl.program_id(1)
    outs = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[:, None]
    rows = matrices + expert.to(tl.int64) * (2 if GATED else 1) * OUT * IN + outs * IN
    end = tl.load(bounds + expert + 1)
    for start in range(tl.load(bounds + expert), end, BLOCK_PAIRS):
        members = start + tl.arange(0, BLOCK_PAIRS)[None, :]
        pairs = tl.load(order + members, members < end, other=0)
        columns = inputs + (pairs // ACTIVE if GATED else pairs) * IN
        total = tl.zeros([BLOCK_OUT, BLOCK_PAIRS], tl.float32)
        up = tl.zeros([BLOCK_OUT, BLOCK_PAIRS], tl.float32)
        for offset in range(0, IN, BLOCK_IN):
            ins = offset + tl.arange(0, BLOCK_IN)
            x = tl.load(columns + ins[:, None], ins[:, None] < IN, other=0.0)
            inside = (outs < OUT) & (ins[None, :] < IN)
            total = tl.dot(tl.load(rows + ins[None, :], inside, other=0.0), x, total, input_precision="ieee")
            if GATED:
                up_rows = tl.load(rows + OUT * IN + ins[None, :], inside, other=0.0)
                up = tl.dot(up_rows, x, up, input_precision="ieee")
        if GATED:
            total *= tl.sigmoid(total) * up * tl.load(weights + pairs)
        tl.store(result + pairs * OUT + outs, total, (outs < OUT) & (members < end))
