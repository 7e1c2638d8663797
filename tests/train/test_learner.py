import dataclasses

import pytest
import torch
from accelerate import Accelerator

from rlmath.config import OptimizerSpec
from rlmath.recipe import load_recipe
from rlmath.rollout import make_sampler
from rlmath.rollout.interface import Request, SamplingParams
from rlmath.train.learner import Learner, learning_rate
from rlmath.train.packing import split_by_tokens
from tests.helpers import make_policy


def one_update(
    recipe, change=lambda rollout: rollout, advantages=(1, -1, 1, -1), prepare=lambda policy: None
):
    policy = make_policy()
    (group,) = make_sampler(policy).sample([Request([1, 2, 3], 4, (0,))], SamplingParams(6))
    prepare(policy)
    learner = Learner(policy.network, load_recipe(recipe), Accelerator())
    return policy, learner.update([change(rollout) for rollout in group], advantages, step=1)


def test_the_update_replays_the_rollout_s_experts(recipe):
    def reroute(policy):
        policy.stock.model.layers[1].mlp.gate.e_score_correction_bias[:2] += 10

    _, replayed = one_update(recipe, prepare=reroute)
    _, free = one_update(recipe, lambda rollout: dataclasses.replace(rollout, experts=None), prepare=reroute)
    assert replayed["logprob_gap/max"] < 1e-5 < 1e-2 < free["logprob_gap/max"]
    assert replayed["kl/reference"] == 0


@pytest.mark.parametrize(("gap", "weight"), [(-1.0, torch.e**-1), (0.5, torch.e**0.5), (3.0, 2.0)])
def test_a_gap_to_the_sampler_is_logged_and_weighted_up_to_the_cap(recipe, gap, weight):
    _, exact = one_update(recipe)
    _, shifted = one_update(
        recipe, lambda rollout: dataclasses.replace(rollout, logprobs=rollout.logprobs - gap)
    )
    assert shifted["logprob_gap/mean"] == pytest.approx(abs(gap), rel=1e-4)
    assert shifted["grad_norm"] == pytest.approx(weight * exact["grad_norm"], rel=1e-4)


def test_a_gradient_that_is_not_finite_changes_no_weight(recipe):
    policy, _ = one_update(recipe, advantages=(torch.inf, 0, 0, 0))
    torch.testing.assert_close(policy.stock.state_dict(), make_policy().stock.state_dict(), rtol=0, atol=0)


def test_the_learning_rate_warms_up_and_decays():
    spec = OptimizerSpec(learning_rate=1, schedule="linear", warmup_steps=2)
    assert [learning_rate(spec, step, 6) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]


def test_micro_batches_keep_to_the_budget():
    assert split_by_tokens([2, 30, 6, 2, 2], 12, padded=False) == [[1], [2, 0, 3, 4]]
    assert split_by_tokens([2, 30, 6, 2, 2], 12, padded=True) == [[1], [2, 0], [3, 4]]
