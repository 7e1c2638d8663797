import math

import pytest
import torch

from rlmath.kernels.drawing import draw_torch, draw_triton
from tests.helpers import KERNEL_DEVICE, kernel_tolerance, needs_triton

pytestmark = pytest.mark.parametrize("draw", [draw_torch, pytest.param(draw_triton, marks=needs_triton)])


@pytest.mark.parametrize(("size", "width"), [(1, 2), (45, 8), (1024, 64), (151_936, 512)])
@pytest.mark.parametrize("temperature", [1, 0.6])
def test_each_token_is_drawn_in_its_own_interval_with_its_log_prob(draw, size, width, temperature):
    torch.manual_seed(0)
    logits, uniforms = 20 + 2 * torch.randn(4, size), torch.rand(4, 2, dtype=torch.float64)
    tokens, logprobs = draw(logits.to(KERNEL_DEVICE), uniforms.to(KERNEL_DEVICE), temperature)

    exact = (logits.double() / temperature).softmax(1)
    for row, token, logprob, (first, second) in zip(exact, tokens.tolist(), logprobs, uniforms, strict=True):
        start = token - token % width
        block = row[start : start + width].sum()
        assert row[:start].sum() <= first < row[:start].sum() + block
        assert row[start:token].sum() <= second * block < row[start : token + 1].sum()
        assert logprob.item() == pytest.approx(math.log(row[token]), rel=kernel_tolerance(torch.float32))


def test_the_extreme_random_numbers_never_pick_an_impossible_token(draw):
    logits = torch.full((2, 1000), -torch.inf, device=KERNEL_DEVICE)
    logits[:, [333, 999]] = 0
    uniforms = torch.tensor([[0.0] * 2, [1 - 2**-53] * 2], dtype=torch.float64, device=KERNEL_DEVICE)
    tokens, logprobs = draw(logits, uniforms, 1)
    assert tokens.tolist() == [333, 999] and logprobs.tolist() == pytest.approx([-math.log(2)] * 2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_diverged_model_draws_a_token_of_the_vocabulary_and_shows_in_its_log_prob(draw):
    logits = torch.zeros(3, 45, device=KERNEL_DEVICE)
    logits[0], logits[1, 44], logits[2, 20] = torch.nan, torch.nan, torch.inf
    tokens, logprobs = draw(logits, torch.full((3, 2), 0.99, dtype=torch.float64, device=KERNEL_DEVICE), 1)
    assert set(tokens.tolist()) <= set(range(45)) and logprobs.isnan().all()


@pytest.mark.gpu
def test_a_replayed_graph_reads_the_new_random_numbers(draw):
    logits, uniforms = torch.zeros(2, 1024, device="cuda"), torch.zeros(2, 2, dtype=torch.float64).cuda()
    assert draw(logits, uniforms, 1)[0].tolist() == [0, 0]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens, _ = draw(logits, uniforms, 1)
    uniforms.copy_(torch.tensor([[0.51, 0.51], [0.999, 0.999]]))
    graph.replay()
    assert tokens.tolist() == [8 * 64 + 32, 1023]
