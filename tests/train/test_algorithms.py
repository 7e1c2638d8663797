import json
from pathlib import Path

import pytest

from rlmath.errors import UserError
from rlmath.rollout.sampler import Sampler
from rlmath.train import train
from rlmath.train.learning.learner import Learner

pytestmark = pytest.mark.usefixtures("two_layers")

PLUGINS = """
def centered(inputs):
    return inputs.rewards - inputs.rewards.mean(1, keepdim=True)

def scaled(factor):
    return lambda inputs: -factor * inputs.advantages * inputs.logprobs

def averaged(inputs):
    return inputs.logprobs.mean()

def varied_on_even_answers(completion_ids, answer):
    return [ids[0] * (int(gold) % 2 == 0) for ids, gold in zip(completion_ids, answer)]
"""


@pytest.fixture(autouse=True)
def plugins(in_a_fresh_folder):
    Path("mine.py").write_text(PLUGINS)


def last_row(folder):
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def test_a_user_s_advantage_and_loss_stand_in_for_ours(recipe):
    ours = last_row(train(recipe, ["steps=1", "algorithm.advantage=group_centered", "out=ours"]))
    custom = [
        "algorithm.advantage=mine.py:centered",
        "algorithm.loss={function: mine.py:scaled, options: {factor: 3}}",
    ]
    assert last_row(train(recipe, ["steps=1", *custom]))["grad_norm"] == pytest.approx(
        3 * ours["grad_norm"], rel=1e-4
    )
    with pytest.raises(
        UserError, match=r"mine.py:averaged must return a tensor of shape \[\d+\], not shape \[\]"
    ):
        train(recipe, ["algorithm.loss=mine.py:averaged", "out=wrong"])


@pytest.mark.parametrize("rounds", [1, 12])
def test_dapo_resamples_uniform_groups_a_bounded_number_of_times_and_masks_truncations(
    recipe, rounds, monkeypatch
):
    seen, calls, update, sample = [], [], Learner.update, Sampler.finish
    monkeypatch.setattr(Learner, "update", lambda self, *args: (seen.extend(args[0]), update(self, *args))[1])
    monkeypatch.setattr(
        Sampler, "finish", lambda self, *a, **k: (calls.append(len(a[0])), sample(self, *a, **k))[1]
    )
    overrides = [
        "algorithm.name=dapo",
        f"algorithm.resample_rounds={rounds}",
        "rollout.prompts=16",
        "steps=1",
    ]
    row = last_row(
        train(recipe, [*overrides, "rewards=mine.py:varied_on_even_answers", "eval.benchmarks=[]"])
    )

    assert len(seen) == 64 and 1 < len(calls) <= 1 + rounds
    assert calls[:2] == [16, 16 * row["uniform_groups"]]
    teaches = [any(example.reward for example in seen[start // 4 * 4 :][:4]) for start in range(64)]
    assert all(teaches) == (rounds == 12)
    ended = [example.rollout.stop_reason == "stop" for example in seen]
    assert not all(ended)
    assert [example.counts for example in seen] == [a and b for a, b in zip(teaches, ended, strict=True)]


def test_preselection_keeps_problems_of_middling_pass_rate_and_measures_once(recipe, monkeypatch):
    Path("sums.csv").write_text("problem,answer\nnever,1\nsometimes,2\nalways,3\n")
    checks = []

    def verify(question, **_):
        checks.append(question)
        return {"never": False, "sometimes": len(checks) % 2, "always": True}[question]

    monkeypatch.setattr(
        "rlmath.train.collecting.preselect.verify_all", lambda questions, **_: list(map(verify, questions))
    )
    for steps in (1, 2):
        folder = train(recipe, ["data.train=sums.csv", "data.preselect.samples=4", f"steps={steps}"])
    assert len(checks) == 12
    assert json.loads((folder / "pass_rates.json").read_text())["pass_rates"] == [0, 0.5, 1]
    rollouts = (folder / "rollouts/step-2/rollouts.jsonl").read_bytes().splitlines()
    assert {json.loads(line)["question"] for line in rollouts} == {"sometimes"}


@pytest.mark.parametrize("name", ["dapo", "cispo"])
def test_a_preset_s_clipping_acts(recipe, name):
    row = last_row(
        train(
            recipe, [f"algorithm.name={name}", "optimizer.learning_rate=0.1", "steps=1", "eval.benchmarks=[]"]
        )
    )
    assert row["updates"] == 12 and row["clip_fraction"] > 0
