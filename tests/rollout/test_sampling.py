import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rlmath.rollout.interface import Request, SamplingParams
from rlmath.rollout.sampling import draw_uniforms, sample_tokens

LOGITS = torch.randn(1, 45, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, None, 1), (0.6, None, 1), (1, 7, 1), (1.3, None, 0.8), (0.8, 20, 0.9)],
)
def test_frequencies_match_the_distribution_that_transformers_samples(temperature, top_k, top_p, device):
    draws = 200_000
    tempered = warped = TemperatureLogitsWarper(float(temperature))(None, LOGITS)
    for warper in (TopKLogitsWarper(top_k or 45), TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    expected = draws * warped.softmax(-1)[0]

    uniforms = torch.from_numpy(draw_uniforms(Request([], 1, (0,)), 0, draws)).to(device)
    params = SamplingParams(1, temperature, top_k, top_p)
    tokens, logprobs = sample_tokens(LOGITS.to(device).expand(draws, -1), uniforms, params)

    counts, possible = tokens.cpu().bincount(minlength=45), expected > 0
    assert not counts[~possible].any()
    freedom = possible.sum() - 1
    assert ((counts - expected) ** 2 / expected)[possible].sum() < freedom + 4 * (2 * freedom) ** 0.5
    assert torch.allclose(logprobs.cpu(), tempered.log_softmax(-1)[0, tokens.cpu()], atol=1e-6)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_the_extreme_random_numbers_never_pick_an_impossible_token(uniform, device):
    logits = torch.full((1, 1000), -torch.inf, device=device)
    logits[0, [333, 500]] = 0
    uniforms = torch.full((1, 2), uniform, dtype=torch.float64, device=device)
    assert sample_tokens(logits, uniforms, SamplingParams(1))[0].item() == (500 if uniform else 333)
