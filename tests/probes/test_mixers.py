"""Each whole mixer against its formulas in float64, token by token."""

import copy

import pytest
import torch
import torch.nn.functional as F

from rlmath.kernels.packing import Packing
from rlmath.probes.grids import GRIDS, MIXERS
from rlmath.probes.mixers import EPSILON, MIXER_LAYERS
from rlmath.probes.model import ProbeModel
from rlmath.probes.scans import CHUNK
from tests.helpers import relative_error
from tests.kernels.oracles import convolve, recurrence

HEADS, ROWS = 2, 2
CASES = [("kda", 70), ("gdn", 70), ("mamba2", 13), ("mamba2", 2 * CHUNK + 40)]


def vectors(mixer, x):
    return [convolve(part.projection(x), part.taps).view(len(x), HEADS, -1) for part in mixer.qkv]


def normalized(x):
    return x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt()


def plain_delta(mixer, x):
    q, k, v = vectors(mixer, x)
    interval = F.softplus(mixer.forget(x) + mixer.interval_bias).view(len(x), HEADS, -1)
    log_decay = (-mixer.log_rate.exp()[:, None] * interval).expand_as(k)
    empty = x.new_zeros(HEADS, mixer.dim, mixer.dim)
    recalled, _ = recurrence(q, k, v, log_decay, mixer.strength(x).sigmoid(), empty)
    return mixer.out((normalized(recalled) * mixer.norm_weight).flatten(1) * mixer.gate(x).sigmoid())


def plain_mamba2(mixer, x):
    state, recalled = x.new_zeros(HEADS, mixer.dim, mixer.dim), []
    intervals = F.softplus(mixer.forget(x) + mixer.interval_bias)[..., None, None]
    for q, k, v, interval in zip(*vectors(mixer, x), intervals, strict=True):
        decay = (-mixer.log_rate.exp()[:, None, None] * interval).exp()
        state = decay * state + interval * k[:, :, None] * v[:, None, :]
        recalled.append((q[:, :, None] * state).sum(1) + mixer.skip * v)
    gated = torch.stack(recalled) * F.silu(mixer.gate(x)).view(len(x), HEADS, -1)
    return mixer.out((normalized(gated) * mixer.norm_weight).flatten(1))


def make_mixer(name, dim):
    """One head remembers across chunks and one forgets quickly. No parameter is left at one."""
    torch.manual_seed(0)
    mixer = MIXER_LAYERS[name](HEADS, dim)
    with torch.no_grad():
        mixer.log_rate.copy_(torch.tensor([0.1, 8]).log())
        if name == "mamba2":
            # At one, the skip would drown the recurrence that is under test.
            mixer.skip *= 0.02
        for parameter in mixer.parameters():
            parameter *= 1 + 0.1 * torch.randn_like(parameter)
    return mixer


def compare(name, length, dim, dtype, device):
    """Pairs of ours and the exact: the output, the input's gradient and each parameter's gradient."""
    mixer = make_mixer(name, dim).to(device)
    x = torch.randn(ROWS * length, HEADS * dim).to(device, dtype).requires_grad_()
    exact, exact_x = copy.deepcopy(mixer).double(), x.detach().double().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        output = mixer(x, Packing([length] * ROWS, device))
    plain = plain_mamba2 if name == "mamba2" else plain_delta
    expected = torch.cat([plain(exact, row) for row in exact_x.split(length)])
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())
    return {"output": (output, expected), "input": (x.grad, exact_x.grad)} | {
        label: (mine.grad, exact.get_parameter(label).grad) for label, mine in mixer.named_parameters()
    }


@pytest.mark.parametrize(("name", "length"), CASES)
def test_values_and_gradients_match_a_float64_recurrence(name, length, device):
    for label, pair in compare(name, length, 8, torch.float32, device).items():
        assert relative_error(*pair) < 2e-5, label


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "length"), CASES)
def test_the_bf16_path_matches_too_and_never_autotunes(name, length, monkeypatch):
    monkeypatch.setattr(
        "triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: pytest.fail("autotuned")
    )
    pairs = compare(name, length, 128, torch.bfloat16, torch.device("cuda"))
    # A head's scalar has one sum over all tokens as its gradient, which can cancel to less than its terms'
    # rounding. So it is measured as a part of the forget gate, and alone only in fp32.
    pooled = [label for label in pairs if label.startswith("forget") or pairs[label][0].numel() == HEADS]
    parts = zip(*(pairs.pop(label) for label in pooled), strict=True)
    pairs["forget gate"] = [torch.cat([x.flatten() for x in side]) for side in parts]
    for label, pair in pairs.items():
        assert relative_error(*pair) < 2e-2, label


def test_mamba2_matches_transformers():
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    dim, length = 8, CHUNK + 9
    ours = make_mixer("mamba2", dim)
    shape = {"num_heads": HEADS, "n_groups": HEADS, "head_dim": dim, "state_size": dim, "expand": 1}
    stock = Mamba2Mixer(Mamba2Config(hidden_size=HEADS * dim, use_conv_bias=False, chunk_size=32, **shape), 0)
    x_b_c = list(ours.qkv)[::-1]
    projections = [ours.gate, *(part.projection for part in x_b_c), ours.forget]
    # Computed from our parameters, so that the stock layer's gradients reach them.
    weights = {
        "in_proj.weight": torch.cat([layer.weight for layer in projections]),
        "conv1d.weight": torch.cat([part.taps for part in x_b_c])[:, None],
        "dt_bias": ours.interval_bias,
        "A_log": ours.log_rate,
        "D": ours.skip.flatten(),
        "norm.weight": ours.norm_weight.flatten(),
        "out_proj.weight": ours.out.weight,
    }
    x = torch.randn(ROWS, length, HEADS * dim, requires_grad=True)
    expected = torch.func.functional_call(stock.eval(), weights, x, strict=True).flatten(0, 1)
    output = ours(x.flatten(0, 1), Packing([length] * ROWS, x.device))
    assert relative_error(output, expected) < 2e-5
    upstream = torch.randn_like(output)
    gradients = (torch.autograd.grad(y, [x, *ours.parameters()], upstream) for y in (output, expected))
    for mine, theirs in zip(*gradients, strict=True):
        assert relative_error(mine, theirs) < 2e-5


def test_mamba2_s_gradients_stay_finite_when_it_forgets_at_once():
    mixer, x = make_mixer("mamba2", 8), torch.randn(2 * CHUNK, 16)
    mixer.interval_bias.data.fill_(100)
    mixer(x, Packing([len(x)], x.device)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in mixer.parameters())


def test_the_paper_s_mixers_match_in_size_and_only_kda_decays_by_channel():
    mixers = [ProbeModel(name, 131, GRIDS["paper"]).mixers[0] for name in MIXERS]
    sizes = [sum(parameter.numel() for parameter in mixer.parameters()) for mixer in mixers]
    assert max(sizes) < 1.005 * min(sizes)
    assert [mixer.forget(torch.zeros(256)).numel() for mixer in mixers] == [256, 2, 2]
