import pytest
import torch
from torch.nn.attention import SDPBackend

from rlmath.kernels.attention import attend_one_by_one, causal_attention, planned_length
from rlmath.kernels.mla_step import mla_step_torch, mla_step_triton
from rlmath.kernels.packing import Packing
from tests.helpers import CPU, KERNEL_DEVICE, KERNEL_DTYPES, kernel_tolerance, needs_triton, relative_error


def attend(q, k, v, scale):
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    future = torch.ones_like(scores).triu(1).bool()
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize(
    ("attention", "lengths", "dtype"),
    [
        (causal_attention, [1, 150, 7], torch.float32),
        pytest.param(causal_attention, [1, 150, 7], torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(causal_attention, [4100, 1, 2304], torch.bfloat16, marks=pytest.mark.gpu),
        (attend_one_by_one, [1, 256, 70, 200, 7], torch.float32),
    ],
)
def test_packed_values_and_gradients_match_each_sequence_alone(attention, lengths, dtype):
    torch.manual_seed(0)
    ours = [
        torch.randn(sum(lengths), 2, dim).to(KERNEL_DEVICE, dtype).requires_grad_() for dim in (192, 192, 128)
    ]
    exact = [x.detach().double().requires_grad_() for x in ours]

    output = attention(*ours, 0.05, Packing(lengths, KERNEL_DEVICE))
    expected = torch.cat(
        [attend(*parts, 0.05) for parts in zip(*(x.split(lengths) for x in exact), strict=True)]
    )
    upstream = torch.randn_like(output)
    output.backward(upstream)
    expected.backward(upstream.double())

    assert relative_error(output, expected) < kernel_tolerance(dtype)
    for mine, theirs in zip(ours, exact, strict=True):
        assert relative_error(mine.grad, theirs.grad) < kernel_tolerance(dtype)


def test_if_torch_declines_cudnn_the_next_choice_builds_no_dense_mask(monkeypatch):
    """It declines under `torch.use_deterministic_algorithms`, and its plain version is quadratic."""
    allowed, cuda = [], torch.backends.cuda

    def attention(q, k, v, **_):
        order = map(SDPBackend, torch._C._get_sdp_priority_order())
        is_on = {
            SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled(),
            SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
            SDPBackend.MATH: cuda.math_sdp_enabled(),
        }
        allowed.extend(backend for backend in order if is_on.get(backend))
        return v

    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", attention)
    attend_one_by_one(*torch.zeros(3, 5, 1, 8), 1.0, Packing([5], CPU))
    assert allowed[:2] == [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def test_cudnn_sees_few_lengths_and_little_padding():
    planned = {length: planned_length(length) for length in range(2048, 32769)}
    assert len(set(planned.values())) == 33
    assert all(length <= padded < 1.125 * length for length, padded in planned.items())


@pytest.mark.parametrize(("heads", "rank", "shared", "programs"), [(35, 512, 64, 4), (3, 24, 8, 80)])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("step", [mla_step_torch, pytest.param(mla_step_triton, marks=needs_triton)])
def test_a_step_reads_only_its_own_written_tokens(step, dtype, heads, rank, shared, programs, monkeypatch):
    monkeypatch.setattr("rlmath.kernels.splits.TARGET_PROGRAMS", programs)
    torch.manual_seed(0)
    lengths, width = [1, 64, 65, 170], rank + shared
    # Wide enough to be split more finely than any row has tokens for.
    table = torch.randperm(12).view(4, 3).repeat(1, 14)
    pages = torch.full((12, 64, width), torch.nan, dtype=dtype)
    contexts = [torch.randn(length, width).to(dtype) for length in lengths]
    for row, context in enumerate(contexts):
        for page, part in zip(table[row], context.split(64), strict=False):
            pages[page, : len(part)] = part
    q = torch.randn(heads, 4, width).to(dtype).transpose(0, 1)

    parts = q.to(KERNEL_DEVICE)[..., :rank], q.to(KERNEL_DEVICE)[..., rank:].contiguous()
    output = step(*parts, *(x.to(KERNEL_DEVICE) for x in (pages, table, torch.tensor(lengths))), 0.05)

    for row, context in enumerate(contexts):
        expected = (q[row].double() @ context.double().T * 0.05).softmax(-1) @ context[:, :rank].double()
        assert relative_error(output[row], expected) < kernel_tolerance(dtype)


@pytest.mark.gpu
def test_a_step_reaches_pages_past_two_billion_elements():
    torch.manual_seed(0)
    with torch.device("cuda"):
        pages, q = torch.zeros(58300, 64, 576, dtype=torch.bfloat16), torch.randn(1, 32, 576).bfloat16()
        table, lengths = torch.arange(58296, 58300, dtype=torch.int32)[None], torch.tensor([200])
    context = pages[-4:].normal_().flatten(0, 1)[:200].double()
    expected = (q[0].double() @ context.T * 0.05).softmax(-1) @ context[:, :512]
    output = mla_step_triton(*q.split([512, 64], dim=-1), pages, table, lengths, 0.05)
    assert relative_error(output[0], expected) < kernel_tolerance(torch.bfloat16)
