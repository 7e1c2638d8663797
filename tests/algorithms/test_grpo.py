import statistics

import pytest
import torch

from rlmath.algorithms.advantages import group_normalized
from rlmath.algorithms.losses import LossInputs, grpo_loss, token_weights


def test_advantages_are_z_scores_among_the_samples_that_have_a_reward():
    nan = torch.nan
    rewards = torch.tensor([[1, 0, 0, 0.5], [1, 1, 1, 1], [1, nan, 0, 0], [nan, nan, nan, 1], [nan] * 4])

    def z_scores(*values):
        return [(value - statistics.mean(values)) / (statistics.stdev(values) + 1e-4) for value in values]

    high, low, _ = z_scores(1, 0, 0)
    expected = [z_scores(1, 0, 0, 0.5), [0] * 4, [high, 0, low, low], [0] * 4, [0] * 4]
    torch.testing.assert_close(group_normalized(rewards), torch.tensor(expected))


@pytest.mark.parametrize(("average", "loss_type"), [("sequence", "grpo"), ("token", "bnpo")])
@pytest.mark.parametrize(("kl_coef", "cap"), [(0.0, None), (0.1, 2.0)])
def test_the_loss_and_its_gradient_match_trl(average, loss_type, kl_coef, cap, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from tests.helpers import TINY_LLAMA, make_policy

    torch.manual_seed(0)
    lengths, advantages = torch.tensor([9, 1, 5, 7]), torch.randn(4)
    mask = torch.arange(9) < lengths[:, None]
    logprobs = (-3 * torch.rand(4, 9)).requires_grad_()
    old, rollout, reference = logprobs.detach() + 0.5 * torch.randn(3, 4, 9)

    policy = make_policy(TINY_LLAMA)
    trainer = GRPOTrainer(
        policy.stock,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        train_dataset=Dataset.from_dict({"prompt": ["1"] * 8}),
        processing_class=policy.source.tokenizer,
        args=GRPOConfig(
            tmp_path,
            use_cpu=True,
            bf16=False,
            loss_type=loss_type,
            epsilon=0.2,
            epsilon_high=0.28,
            vllm_importance_sampling_mode="token_truncate",
            vllm_importance_sampling_clip_max=2.0,
            # The KL term as the GRPO paper has it.
            use_bias_correction_kl=False,
        ),
    )
    # TRL applies importance sampling only to vLLM's rollouts.
    trainer.use_vllm, trainer.beta, trainer.current_gradient_accumulation_steps = cap is not None, kl_coef, 1
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, torch.zeros(4, 9), None)
    trainer.model.train()
    theirs = trainer._compute_loss(
        trainer.model,
        {
            "prompt_ids": torch.ones(4, 1, dtype=torch.long),
            "prompt_mask": torch.ones(4, 1, dtype=torch.long),
            "completion_ids": torch.ones(4, 9, dtype=torch.long),
            "completion_mask": mask.long(),
            "advantages": advantages,
            "old_per_token_logps": old,
            "sampling_per_token_logps": rollout,
            "ref_per_token_logps": reference,
        },
    )

    inputs = LossInputs(
        logprobs[mask],
        old[mask],
        rollout[mask],
        reference[mask] if kl_coef else None,
        advantages.repeat_interleave(lengths),
    )
    per_token = grpo_loss(inputs, 0.2, 0.28, cap, kl_coef)
    ours = (per_token.loss * token_weights(lengths, average, 4, 22).repeat_interleave(lengths)).sum()

    assert per_token.clipped.any() and ((old - rollout)[mask].exp() > 2).any()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, logprobs), torch.autograd.grad(theirs, logprobs))
    clipped = trainer._metrics["train"]["clip_ratio/region_mean"][0]
    assert per_token.clipped.float().mean().item() == pytest.approx(clipped)
