"""One decoding step of the routed experts. Its cost is reading their matrices, which it does once each."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from rlmath.kernels.backend import tile, tl, triton, use_triton
from rlmath.kernels.experts import Stored, apply_experts
from rlmath.kernels.int4 import Int4Matrices
from rlmath.kernels.int4_step import multiply_int4
from rlmath.kernels.pairs import sum_pairs_triton
from rlmath.kernels.routing import Routes, Rule, route, route_triton


class ExpertTiling(NamedTuple):
    few_pairs: int
    many_pairs: int
    """An expert whose pairs overflow the narrow tile gets this one, or its matrix would be read again."""
    outputs: int
    row_bytes: int
    warps: int
    stages: int


def choose_tiling(pairs_per_expert: float, gated: bool, matrices: Stored, input_bytes: int) -> ExpertTiling:
    """The fastest on Hopper, over even and skewed routing. All fit in 99 KiB."""
    if isinstance(matrices, Int4Matrices):
        pairs = (32, 64) if pairs_per_expert > 28 and input_bytes == 2 else (8, 32)
        return ExpertTiling(*pairs, 64 if gated else 128, 64, warps=4, stages=4)
    if matrices.scale is not None:
        # Widening takes registers, and more programs at once count for more than a second read.
        pairs = (16, 16) if pairs_per_expert <= 13 else (32, 64) if gated else (32, 32)
        return ExpertTiling(*pairs, 64, 128, warps=4, stages=3)
    few_pairs, stages = (16, 4) if pairs_per_expert <= 13 else (32, 3)
    return ExpertTiling(few_pairs, 64, 64, 128, warps=4, stages=stages)


def experts_step(
    x: Tensor, logits: Tensor, bias: Tensor | None, rule: Rule, gate_up: Stored, down: Stored, shared: Tensor
) -> tuple[Tensor, Tensor]:
    """logits: [tokens, terms, experts]. Returns the routed output plus `shared`, and the experts chosen."""
    if use_triton(x.device):
        routes = route_triton(logits, bias, rule)
        return experts_step_triton(x, routes, gate_up, down, shared), routes.chosen
    chosen, weights = route(logits.sum(1), bias, rule)
    return apply_experts(x, chosen, weights, gate_up, down) + shared, chosen


def experts_step_triton(x: Tensor, routes: Routes, gate_up: Stored, down: Stored, shared: Tensor) -> Tensor:
    inner = project_pairs(x.contiguous(), routes, gate_up, gated=True)
    pairs = project_pairs(inner, routes, down, gated=False)
    return sum_pairs_triton(pairs, None, routes.chosen.shape[1], shared)


def project_pairs(inputs: Tensor, routes: Routes, matrices: Stored, gated: bool, among: int = 0) -> Tensor:
    """`gated` reads a token's input and gives the pair's weighted SwiGLU; else both sides are the pair's.

    `among` is the number of experts that the tokens chose from, if `matrices` holds only some.
    """
    experts, (tokens, active), width = len(matrices.weight), routes.chosen.shape, inputs.shape[1]
    outputs = matrices.outputs // (1 + gated)
    tiling = choose_tiling(tokens * active / (among or experts), gated, matrices, inputs.element_size())
    result, block_out = inputs.new_empty(tokens * active, outputs), min(tiling.outputs, tile(outputs))
    element_bytes = max(matrices.weight.element_size(), inputs.element_size() // 2)
    _project_kernel[(triton.cdiv(outputs, block_out), len(routes.used))](
        *(inputs, matrices.weight, matrices.scale, *routes[1:], result, tokens),
        EXPERTS=experts,
        IN=width,
        OUT=outputs,
        ACTIVE=active,
        GATED=gated,
        BLOCK_IN=min(tiling.row_bytes // element_bytes, tile(width)),
        BLOCK_OUT=block_out,
        FEW=tiling.few_pairs,
        MANY=tiling.many_pairs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return result


@triton.jit(do_not_specialize=["tokens"])
def _project_kernel(
    inputs: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    used: tl.tensor,
    result: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ACTIVE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    FEW: tl.constexpr,
    MANY: tl.constexpr,
) -> None:
    """Streams BLOCK_OUT rows of one expert's matrix past the pairs that chose it."""
    if tl.program_id(1) >= tl.load(counts + EXPERTS):
        return
    expert = tl.load(used + tl.program_id(1)).to(tl.int64)
    outs = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[:, None]
    # A row past the end reads the last one again, and is not stored.
    rows, count = tl.minimum(outs, OUT - 1), tl.load(counts + expert)
    # The loop is compiled for each width of tile, and runs for one of them.
    for narrow in tl.static_range(1 + (FEW < MANY)):
        is_its_width = count <= FEW if narrow else (count > FEW) | (FEW == MANY)
        for start in range(0, tl.where(is_its_width, count, 0), MANY):
            places = start + tl.arange(0, FEW if narrow else MANY)[None, :]
            is_pair = places < count
            pairs = tl.load(members + expert * tokens + places, is_pair, other=0)
            columns = inputs + (pairs // ACTIVE if GATED else pairs) * IN
            if matrices.dtype.element_ty == tl.int16:
                total, up = multiply_int4(matrices, scales, expert, rows, columns, is_pair, IN, OUT, GATED)
            else:
                total, up = _multiply(
                    matrices, scales, expert, rows, columns, is_pair, IN, OUT, GATED, BLOCK_IN
                )
            if GATED:
                total *= tl.sigmoid(total) * up * tl.load(weights + pairs)
            tl.store(result + pairs * OUT + outs, total, (outs < OUT) & is_pair)


@triton.jit()
def _multiply(
    matrices: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    is_pair: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `multiply_int4`, for whole or FP8 matrices."""
    rows += expert * (2 if GATED else 1) * OUT
    total = tl.zeros([rows.shape[0], columns.shape[1]], tl.float32)
    up = tl.zeros([rows.shape[0], columns.shape[1]], tl.float32)
    for offset in range(0, IN, BLOCK_IN):
        ins = offset + tl.arange(0, BLOCK_IN)
        x = tl.load(columns + ins[:, None], is_pair & (ins[:, None] < IN), other=0.0)
        cells, inside = matrices + rows * IN + ins[None, :], ins[None, :] < IN
        total = _add_product(total, tl.load(cells, inside, other=0.0), x)
        if GATED:
            up = _add_product(up, tl.load(cells + OUT * IN, inside, other=0.0), x)
    if scales is not None:
        total *= tl.load(scales + rows)
        if GATED:
            up *= tl.load(scales + rows + OUT)
    return total, up


@triton.jit()
def _add_product(total: tl.tensor, block: tl.tensor, x: tl.tensor) -> tl.tensor:
    if block.dtype.is_fp8():
        # Straight to bf16 takes an instruction so slow that it, and not memory, would set the pace.
        block = block.to(tl.float32)
    return tl.dot(block.to(x.dtype), x, total, input_precision="ieee")
