import json

import pytest
import torch

from rlmath.kernels.backend import FLA_CONFIGS
from rlmath.kernels.kda_chunk import kda_chunked
from rlmath.kernels.kda_step import JOURNAL_LENGTH, kda_step_torch, kda_step_triton
from rlmath.kernels.packing import Packing
from tests.helpers import KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error


def recurrence(q, k, v, log_decay, beta, state):
    """The paper's formula in float64, matrix by matrix, with the state as [heads, key, value]."""
    dim, outputs = q.shape[-1], []
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    for t in range(len(q)):
        key, strength = k[t, :, :, None], beta[t, :, None, None]
        erase = torch.eye(dim, dtype=torch.float64, device=q.device) - strength * key @ key.mT
        state = erase @ torch.diag_embed(log_decay[t].exp()) @ state + strength * key @ v[t, :, None, :]
        outputs.append((state.mT @ q[t, :, :, None])[..., 0] / dim**0.5)
    return torch.stack(outputs), state


def draw(shape, gates, dtype, device):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *shape).to(dtype)
    log_decay = -0.3 * torch.rand(shape)
    if gates == "extreme":
        log_decay *= torch.tensor([0, 1e-6, 1, 1, 300, 1e6])[torch.randint(6, shape)]
    return [x.to(device) for x in (q, k, v, log_decay, torch.rand(shape[:-1]))]


@pytest.mark.parametrize("gates", ["usual", "extreme"])
@pytest.mark.parametrize(("heads", "dim"), [(2, 128), (3, 24)])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("kernel", ["torch", pytest.param("triton", marks=needs_triton)])
def test_steps_match_float64_with_rows_that_join_at_different_times(kernel, dtype, heads, dim, gates):
    steps, slots, joins = 10, torch.tensor([4, 0, 2]), torch.tensor([0, 1, 3])
    q, k, v, log_decay, beta = draw((steps, 3, heads, dim), gates, dtype, KERNEL_DEVICE)
    initial = torch.randn(5, heads, dim, dim, device=KERNEL_DEVICE)
    state = initial.clone()
    journal = torch.full((5, heads, JOURNAL_LENGTH, 3, dim), torch.nan, device=KERNEL_DEVICE)

    outputs = torch.full_like(v, torch.nan)
    for t in range(steps):
        rows = int((joins <= t).sum())
        inputs = torch.stack([q[t], k[t], v[t]], dim=1)[:rows], log_decay[t, :rows], beta[t, :rows]
        where, ages = slots[:rows].to(KERNEL_DEVICE), (t - joins[:rows]).to(KERNEL_DEVICE)
        if kernel == "torch":
            outputs[t, :rows] = kda_step_torch(*inputs, state, where)
        else:
            outputs[t, :rows] = kda_step_triton(*inputs, state, journal, where, ages)

    for row, (slot, join) in enumerate(zip(slots, joins, strict=True)):
        inputs = (x[join:, row].double() for x in (q, k, v, log_decay, beta))
        expected, _ = recurrence(*inputs, initial[slot].double().mT)
        assert relative_error(outputs[join:, row], expected) < kernel_tolerance(dtype)
    assert torch.equal(state[[1, 3]], initial[[1, 3]])


@pytest.mark.gpu
def test_a_step_reaches_slots_past_two_billion_elements():
    heads, dim, slots = 32, 128, 4100
    q, k, v, log_decay, beta = draw((5, 1, heads, dim), "usual", torch.float32, "cuda")
    state = torch.zeros(slots, heads, dim, dim, device="cuda")
    journal = torch.empty(slots, heads, JOURNAL_LENGTH, 3, dim, device="cuda")
    last, ages = torch.tensor([slots - 1], device="cuda"), torch.arange(5, device="cuda")[:, None]
    qkv = torch.stack([q, k, v], dim=2)
    outputs = [
        kda_step_triton(qkv[t], log_decay[t], beta[t], state, journal, last, ages[t]) for t in range(5)
    ]
    expected, _ = recurrence(*(x[:, 0].double() for x in (q, k, v, log_decay, beta)), state[0].double())
    assert relative_error(torch.cat(outputs), expected) < 1e-5


def check_chunked(lengths, heads, dim, gates, dtype, device, tolerance):
    ours = [x.requires_grad_() for x in draw((sum(lengths), heads, dim), gates, dtype, device)]
    output, states = kda_chunked(*ours, Packing(lengths, device), want_state=True)

    exact = [x.detach().double().requires_grad_() for x in ours]
    empty = exact[0].new_zeros(heads, dim, dim)
    alone = [recurrence(*parts, empty) for parts in zip(*(x.split(lengths) for x in exact), strict=True)]
    expected = torch.cat([outputs for outputs, _ in alone])
    assert relative_error(output, expected) < tolerance
    assert relative_error(states, torch.stack([state.mT for _, state in alone])) < tolerance

    output, _ = kda_chunked(*ours, Packing(lengths, device), want_state=False)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())
    for mine, theirs in zip(ours, exact, strict=True):
        assert relative_error(mine.grad, theirs.grad) < tolerance


@pytest.mark.parametrize("gates", ["usual", "extreme"])
def test_packed_values_and_gradients_match_float64(gates, device):
    check_chunked([1, 37, 16, 5], 2, 16, gates, torch.float32, device, tolerance=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("gates", ["usual", "extreme"])
@pytest.mark.parametrize(
    ("lengths", "dim"),
    [([1, 137, 64, 5], 128), ([3] * 260 + [70], 128), ([70, 5], 16)],
    ids=["few", "many", "narrow"],
)
def test_fla_matches_float64_and_never_autotunes(lengths, dim, gates, monkeypatch):
    """fla picks other kernels once a batch has many chunks."""
    monkeypatch.setattr(
        "triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: pytest.fail("autotuned")
    )
    check_chunked(lengths, 4, dim, gates, torch.bfloat16, torch.device("cuda"), tolerance=2e-2)


@pytest.mark.gpu
def test_fla_s_kernels_for_one_long_sequence_match_the_torch_path(monkeypatch):
    monkeypatch.setattr(
        "triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: pytest.fail("autotuned")
    )
    ours = [x.requires_grad_() for x in draw((6400, 32, 128), "usual", torch.bfloat16, "cuda")]
    # Too long for the float64 recurrence, which the fp32 path has been held to above.
    exact = [x.detach().float().requires_grad_() for x in ours]
    output, expected = (kda_chunked(*x, Packing([6400], ours[0].device), False)[0] for x in (ours, exact))
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.float())
    assert relative_error(output, expected) < 2e-2
    for mine, theirs in zip(ours, exact, strict=True):
        assert relative_error(mine.grad, theirs.grad) < 2e-2


@needs_triton
def test_shipped_configurations_fit_the_installed_fla():
    pytest.importorskip("fla")
    import gc

    import fla.ops.kda  # noqa: F401
    from fla.ops.utils.cache import CachedAutotuner

    tuners = [each for each in gc.get_objects() if type(each) is CachedAutotuner]
    tunables = {(tuner.kernel_name, frozenset(tuner.configs[0].kwargs)) for tuner in tuners}
    files = list(FLA_CONFIGS.glob("*.json"))
    assert files
    for file in files:
        assert (file.stem, frozenset(json.loads(file.read_text())["default_config"]["kwargs"])) in tunables
