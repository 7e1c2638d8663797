import pytest

from rlmath.rollout import make_sampler
from rlmath.rollout.interface import Request, SamplingParams
from tests.helpers import TINY_LLAMA, make_policy, random_tokens, stock_logprobs


def test_on_a_cpu_only_rows_of_like_length_are_padded_together():
    policy, shapes = make_policy(TINY_LLAMA), []
    policy.stock.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    prompts = [random_tokens(length, length) for length in (9, 40, 10, 8, 35, 10)]
    requests = [Request(prompt, 1, (index,)) for index, prompt in enumerate(prompts)]
    rollouts = [rollout for (rollout,) in make_sampler(policy, 3).sample(requests, SamplingParams(2))]

    assert [shape for shape in shapes if shape[1] > 1] == [(2, 40), (3, 10), (1, 8)]
    assert [rollout.prompt for rollout in rollouts] == prompts
    expected = stock_logprobs(policy.stock, rollouts).tolist()
    assert [p for rollout in rollouts for p in rollout.logprobs] == pytest.approx(expected, abs=1e-4)
