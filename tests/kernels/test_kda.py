import functools
import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rlmath.kernels import kda_chunk
from rlmath.kernels.backend import FLA_CONFIGS, triton
from rlmath.kernels.forget_gate import MIN_LOG_DECAY
from rlmath.kernels.kda_chunk import kda_chunked, kda_chunked_fla
from rlmath.kernels.kda_fused import FusedKDA, gradients
from rlmath.kernels.kda_fused.checking import agrees_with
from rlmath.kernels.packing import Packing
from tests.helpers import KERNEL_DEVICE, needs_triton, relative_error
from tests.kernels.oracles import recurrence
from tests.runs import ROOT


def draw(shape, gates, dtype, device):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *shape).to(dtype)
    log_decay = -0.3 * torch.rand(shape)
    beta = torch.rand(shape[:-1])
    if gates == "alike":
        # As when a model repeats one token: each write all but undoes the one before.
        k, beta = k[:1] + 0.1 * k, 0.9 + 0.1 * beta
    if gates in ("alike", "lasting"):
        log_decay /= 1e4
    if gates == "extreme":
        log_decay *= torch.tensor([0, 1e-6, 1, 1, 300, 1e6])[torch.randint(6, shape)]
        beta *= torch.tensor([0, 1e-7, 1, 1, 1])[torch.randint(5, beta.shape)]
    return [x.to(device) for x in (q, k, v, log_decay, beta)]


def bounded(q, k, v, log_decay, *others, **options):
    """With the floor that the forget gate applies. The oracle has none."""
    return kda_chunked(q, k, v, log_decay.clamp(min=MIN_LOG_DECAY), *others, **options)


def check_chunked(*case, tolerance):
    assert errors_of(*case).max() < tolerance


def errors_of(lengths, heads, dim, gates, dtype, device):
    """Of the outputs, the last states and the five gradients."""
    ours = [x.requires_grad_() for x in draw((sum(lengths), heads, dim), gates, dtype, device)]
    output, states = bounded(*ours, Packing(lengths, device), want_state=True)

    exact = [x.detach().double().requires_grad_() for x in ours]
    empty = exact[0].new_zeros(heads, dim, dim)
    alone = [recurrence(*parts, empty) for parts in zip(*(x.split(lengths) for x in exact), strict=True)]
    expected = torch.cat([outputs for outputs, _ in alone])
    pairs = [(output, expected), (states, torch.stack([state for _, state in alone]))]

    output, _ = bounded(*ours, Packing(lengths, device), want_state=False)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())
    pairs += [(mine.grad, theirs.grad) for mine, theirs in zip(ours, exact, strict=True)]
    return torch.tensor([relative_error(*pair) for pair in pairs])


@pytest.mark.parametrize("gates", ["usual", "extreme", "alike"])
def test_packed_values_and_gradients_match_float64(gates, device):
    check_chunked([1, 37, 16, 5], 2, 16, gates, torch.float32, device, tolerance=2e-5)


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the kernels for real")
@pytest.mark.parametrize("gates", ["usual", "extreme", "alike"])
def test_our_kernels_match_float64_in_the_interpreter(gates, monkeypatch):
    monkeypatch.setattr(kda_chunk, "_gpu_kernel", lambda q: FusedKDA.apply)
    check_chunked([1, 133, 64], 2, 24, gates, torch.float32, torch.device("cpu"), tolerance=2e-5)


@needs_triton
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_kernel_that_was_compiled_wrongly_is_noticed_even_in_a_checkpointed_pass(
    is_wrong, monkeypatch, caplog
):
    if is_wrong:
        monkeypatch.setattr(gradients, "add_through_pairs", lambda *_: None)
    (dtype, heads), verdicts = (torch.bfloat16, 4) if torch.cuda.is_available() else (torch.float32, 1), []
    if KERNEL_DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("our kernels are for Hopper")
    check = functools.cache(agrees_with.__wrapped__)

    def layer(x):
        verdicts.append(check(kda_chunk._kda_chunked_torch, KERNEL_DEVICE, dtype, heads, 128))
        return x.sin()

    checkpoint(layer, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert verdicts == [not is_wrong] * 2
    assert ("compiles rlmath's KDA kernels wrongly" in caplog.text) == is_wrong


@pytest.fixture(params=["ours", "fla"])
def gpu_kernels(request, monkeypatch):
    """fla's are what a card gets when ours are found wrong."""
    if request.param == "ours":
        if torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("our kernels are for Hopper")
        monkeypatch.setattr(kda_chunk, "kda_chunked_fla", lambda *_: pytest.fail("fla ran"))
    else:
        monkeypatch.setattr(kda_chunk, "agrees_with", lambda *_: False)
    monkeypatch.setattr(
        "triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: pytest.fail("autotuned")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("gates", ["usual", "extreme"])
@pytest.mark.parametrize(
    ("lengths", "dim"),
    [([1, 137, 64, 5], 128), ([3] * 260 + [70], 128), ([70, 5], 16)],
    ids=["few", "many", "narrow"],
)
def test_the_gpu_kernels_match_float64_and_never_autotune(lengths, dim, gates, gpu_kernels):
    """fla picks other kernels once a batch has many chunks."""
    check_chunked(lengths, 4, dim, gates, torch.bfloat16, torch.device("cuda"), tolerance=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_kernels", ["ours"], indirect=True)
def test_where_bf16_does_worst_our_kernels_are_about_as_close_as_fla_s(gpu_kernels, monkeypatch):
    case = [640], 4, 128, "alike", torch.bfloat16, torch.device("cuda")
    ours = errors_of(*case)
    monkeypatch.setattr(kda_chunk, "_gpu_kernel", lambda q: kda_chunked_fla)
    assert (ours / errors_of(*case)).max() < 1.5


@pytest.mark.gpu
@pytest.mark.parametrize("gates", ["usual", "lasting"])
def test_the_gpu_kernels_for_one_long_sequence_match_the_torch_path(gates, gpu_kernels):
    """With lasting gates, a rounding error that nothing corrects would grow along the sequence."""
    ours = [x.requires_grad_() for x in draw((6400, 32, 128), gates, torch.bfloat16, "cuda")]
    packing, exact = Packing([6400], ours[0].device), [x.detach().float().requires_grad_() for x in ours]
    output, _ = kda_chunked(*ours, packing, False)
    output.backward(upstream := torch.randn_like(output))
    # Too long for the float64 recurrence, which the fp32 path has been held to. That keeps 1 GiB a head.
    for heads in (slice(first, first + 8) for first in range(0, 32, 8)):
        expected, _ = kda_chunked(*(x[:, heads] for x in exact), packing, False)
        expected.backward(upstream[:, heads].float())
        assert relative_error(output[:, heads], expected) < 2e-2
    for mine, theirs in zip(ours, exact, strict=True):
        assert relative_error(mine.grad, theirs.grad) < 2e-2


@needs_triton
@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="fla is not installed")
def test_on_every_card_fla_launches_only_what_its_own_lists_allow_and_never_autotunes(tmp_path):
    # fla has other lists for Blackwell before Triton 3.8.
    cards = ["sm_80", "sm_89", "sm_90", "sm_100:3.7.1", "sm_100:3.8.0", "sm_120:3.7.1", "sm_120:3.8.0"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FLA_")}
    command = [sys.executable, "-m", "tests.kernels.cards", *cards]
    output = subprocess.check_output(command, cwd=ROOT, env=environment | {"TMPDIR": str(tmp_path)})
    launches = [json.loads(line) for line in output.splitlines()]
    assert [launch for launch in launches if launch["tuned"] or not launch["listed"]] == []

    # Every card got as far as the backward pass, and the launches are our choices, each of use somewhere.
    assert [each["card"] for each in launches if each["kernel"] == "chunk_kda_bwd_kernel_wy_dqkg"] == cards
    assert {(launch["kernel"], frozenset(launch["config"].items())) for launch in launches} == {
        (kernel, frozenset(triton.Config(**choice).all_kwargs().items()))
        for kernel, choices in json.loads((FLA_CONFIGS / "choices.json").read_text()).items()
        for choice in choices
    }
