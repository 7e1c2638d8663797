import itertools

import pytest
import torch
import torch.nn.functional as F

from rlmath.kernels.kda_recurrence import JOURNAL_LENGTH, choose_tiling
from rlmath.kernels.kda_step import KDAInputs, KDAMemory, KDAWeights, kda_step_torch, kda_step_triton
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error
from tests.kernels.oracles import convolve, recurrence

STEPS = 2 * JOURNAL_LENGTH + 2


def draw(rows, slots, heads, dim, gates, dtype):
    """Each step's inputs are columns of one matrix, as they are in the model."""
    torch.manual_seed(0)
    width = heads * dim
    with KERNEL_DEVICE:
        steps = torch.randn(STEPS, rows, 5 * width + heads).to(dtype)
        bias = torch.full((width,), -3.0)
        if gates == "extreme":
            bias = torch.tensor([-1e4, -14, -3, -3, 0, 100, 1e6])[torch.randint(7, (width,))]
        weights = KDAWeights(torch.randn(4, 3 * width), 1 + torch.rand(heads), bias, torch.randn(dim), 1e-5)
        memory = KDAMemory(
            torch.randn(slots, 3, 3 * width).to(dtype),
            torch.randn(slots, heads, dim, dim),
            torch.full((slots, heads, JOURNAL_LENGTH, 3, dim), torch.nan),
            torch.zeros(slots, heads, dtype=torch.int32),
        )
    return steps, weights, memory


def columns(matrix, heads, dim):
    qkv, forget, gate, strength = matrix.split([3 * heads * dim, heads * dim, heads * dim, heads], dim=-1)
    return KDAInputs(qkv, forget, strength, gate)


def whole_sequence(steps, weights, tails, state):
    heads, dim = state.shape[:2]
    x = columns(steps.double(), heads, dim)
    qkv = convolve(torch.cat([tails.double(), x.qkv]), weights.taps.double().T)[len(tails) :]
    interval = F.softplus(x.forget + weights.forget_bias).unflatten(1, (heads, dim))
    inputs = *qkv.unflatten(1, (3, heads, dim)).unbind(1), -weights.forget_rate[:, None] * interval
    o, _ = recurrence(*inputs, x.strength.sigmoid(), state.double())
    normed = o / (o.square().mean(-1, keepdim=True) + weights.epsilon).sqrt() * weights.norm
    return normed.flatten(1) * x.gate.sigmoid()


@pytest.mark.parametrize("gates", ["usual", "extreme"])
@pytest.mark.parametrize(("heads", "dim"), [pytest.param(1, 128, marks=pytest.mark.gpu), (2, 24)])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "tiled_for",
    [
        "torch",
        pytest.param([1], marks=pytest.mark.gpu, id="small"),
        pytest.param([512], marks=pytest.mark.gpu, id="medium"),
        pytest.param([8192], marks=pytest.mark.gpu, id="large"),
        pytest.param([8192] * 11 + [1, 1] + [512] * 5, marks=needs_triton, id="changing"),
    ],
)
def test_steps_match_float64_with_rows_that_join_between_flushes(
    tiled_for, dtype, heads, dim, gates, monkeypatch
):
    sizes = itertools.cycle(tiled_for)
    monkeypatch.setattr("rlmath.kernels.kda_step.choose_tiling", lambda _: choose_tiling(next(sizes)))
    slots, joins = torch.tensor([[4, 0, 2], [0, 3, 13]], device=KERNEL_DEVICE)
    steps, weights, initial = draw(3, 5, heads, dim, gates, dtype)
    memory = KDAMemory(*(part.clone() for part in initial))

    outputs = steps.new_full((STEPS, 3, heads * dim), torch.nan)
    for t in range(STEPS):
        rows = int((joins <= t).sum())
        inputs = columns(steps[t, :rows], heads, dim), weights, memory, slots[:rows]
        is_torch = tiled_for == "torch"
        outputs[t, :rows] = (
            kda_step_torch(*inputs) if is_torch else kda_step_triton(*inputs, t - joins[:rows])
        )

    for row, (slot, join) in enumerate(zip(slots, joins, strict=True)):
        expected = whole_sequence(steps[join:, row], weights, initial.tails[slot], initial.state[slot])
        assert relative_error(outputs[join:, row], expected) < kernel_tolerance(dtype)
    assert torch.equal(memory.state[[1, 3]], initial.state[[1, 3]])
    assert torch.equal(memory.tails[[1, 3]], initial.tails[[1, 3]])


@pytest.mark.gpu
def test_an_odd_batch_reaches_slots_past_two_billion_elements():
    heads, dim, rows, count = 32, 128, 67, 4100
    steps, weights, memory = draw(rows, count, heads, dim, "usual", torch.float32)
    slots = torch.arange(count - rows, count, device="cuda")
    expected = whole_sequence(steps[:, -1], weights, memory.tails[-1], memory.state[-1])
    outputs = [
        kda_step_triton(columns(x, heads, dim), weights, memory, slots, torch.full_like(slots, age))[-1]
        for age, x in enumerate(steps)
    ]
    assert relative_error(torch.stack(outputs), expected) < 1e-5
