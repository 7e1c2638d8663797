"""Whole runs with `rollout.max_lag`, on rollouts whose lengths spread widely."""

import json
import os
import re
import signal
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from rlmath.algorithms.presets import PRESETS
from rlmath.errors import UserError
from rlmath.rollout import runner
from rlmath.rollout.engine import DecodingEngine
from rlmath.train import train
from rlmath.train.learning.learner import Learner
from tests.runs import MISTRAL, STREAMING, TWO_LAYERS, metrics, weights

SETTINGS = [
    *TWO_LAYERS,
    *STREAMING,
    "steps=6",
    "eval.benchmarks=[]",
    "checkpoint.every=99",
    "rollout.save_every=1",
]
MINE = """
import os, random, signal, time

def even(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

def slow(completion_ids):
    time.sleep(random.random() / 20)
    return even(completion_ids)

def alarmed(completion_ids):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return even(completion_ids)

def flaky(completion_ids, trainer_state):
    if os.environ.get("FAULT") and trainer_state.global_step >= 2:
        raise ConnectionError("down")
    return even(completion_ids)

def rarely_varied(completion_ids, answer):
    return even(completion_ids) if int(answer[0]) % 2 else [0.0] * len(answer)

def loss(inputs):
    return -inputs.advantages * inputs.logprobs
"""


@pytest.fixture(autouse=True)
def mine(in_a_fresh_folder, monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.setattr("rlmath.train.recorder.write_report", lambda *_: None)


@pytest.fixture
def learned(monkeypatch):
    """The examples of each step."""
    steps, update = {}, Learner.update

    def watch(self, examples, step):
        steps[step] = examples
        return update(self, examples, step)

    monkeypatch.setattr(Learner, "update", watch)
    return steps


def rollouts(folder="run"):
    files = Path(folder).glob("rollouts/step-*/rollouts.jsonl")
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def assert_every_group_reached_one_step(steps, folder="run"):
    assert Counter(row["group"] for row in rollouts(folder)) == dict.fromkeys(range(steps * 3), 4)


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def test_the_lag_is_bounded_and_nothing_is_dropped_cut_or_started_in_vain(recipe, learned, monkeypatch):
    submitted, submit = [], DecodingEngine.submit
    monkeypatch.setattr(DecodingEngine, "submit", lambda e, g: (submitted.extend(g), submit(e, g))[1])
    rows = metrics(train(recipe, SETTINGS))[1:]
    assert len(submitted) == 6 * 3
    assert_every_group_reached_one_step(6)
    for row in rows:
        own = [example.rollout for example in learned[row["step"]]]
        lags = np.concatenate([row["step"] - 1 - rollout.versions for rollout in own])
        assert (row["lag/max"], row["lag/mean"]) == (lags.max(), pytest.approx(lags.mean()))
        assert lags.min() >= 0
        assert all(r.tokens[-1] < 30 or len(r.tokens) == 24 for r in own)
    assert max(row["lag/max"] for row in rows) == 2
    assert any(len(set(e.rollout.versions)) > 1 for examples in learned.values() for e in examples)
    assert rows[0]["importance/ess"] == pytest.approx(1) and min(r["importance/ess"] for r in rows) < 0.9999

    waiting = metrics(train(recipe, [*SETTINGS, "rollout.max_lag=0", "out=waiting"]))[1:]
    assert {row["lag/max"] for row in waiting} == {0}
    assert rows[1]["decode_batch"] > 1.5 * waiting[1]["decode_batch"]
    questions = [Counter(row["question"] for row in rollouts(folder)) for folder in ("run", "waiting")]
    assert questions[0] == questions[1]


def test_the_gap_exposes_a_sampler_that_is_wrong_and_not_one_that_is_old(recipe, monkeypatch):
    def gaps(out):
        rows = metrics(train(recipe, [*SETTINGS, "optimizer.learning_rate=1e-2", f"out={out}"]))
        assert max(row.get("kl/rollout", 0) for row in rows) > 1e-3
        return [row["logprob_gap/max"] for row in rows[2:] if "logprob_gap/max" in row]

    right = gaps("right")
    assert len(right) >= 3 and max(right) < 1e-4
    # An engine that misses the updates of its fused weights.
    monkeypatch.setattr(runner.Runner, "use_weights", lambda *_: None)
    assert min(gaps("wrong")) > 1e-2


@pytest.mark.parametrize(
    "overrides",
    [
        *(
            [f"algorithm.name={name}", "algorithm.critic.warmup_steps=1", "data.ptx=tiny.csv"]
            for name in PRESETS
        ),
        ["algorithm.loss=mine.py:loss"],
        [MISTRAL],
    ],
    ids=[*PRESETS, "own-loss", "generate"],
)
def test_every_algorithm_learns_from_old_tokens(recipe, overrides):
    quick = ["steps=3", "algorithm.minibatches=2", "algorithm.epochs=1", "rollout.max_new_tokens=8"]
    last = metrics(train(recipe, [*SETTINGS, *quick, *overrides]))[-1]
    assert 1 <= last["lag/max"] <= 2 and last["grad_norm"] > 0
    assert_every_group_reached_one_step(3)


def test_dynamic_sampling_replaces_uniform_groups_within_the_bound(recipe, learned):
    rows = metrics(train(recipe, [*SETTINGS, "rewards=mine.py:rarely_varied", "algorithm.resample_rounds=9"]))
    assert all(example.counts for examples in learned.values() for example in examples)
    assert max(row["uniform_groups"] for row in rows[1:]) > 0 and max(r["lag/max"] for r in rows[1:]) <= 2
    assert_every_group_reached_one_step(6)


def test_neither_the_clock_nor_an_eval_nor_a_rewards_thread_changes_a_run(recipe):
    expected = train(recipe, [*SETTINGS, "rewards=mine.py:even"])
    evals = ["eval.benchmarks=arithmetic_test", "eval.every=2", "eval.limit=2"]
    assert_same_weights(train(recipe, [*SETTINGS, "rewards=mine.py:slow", *evals, "out=slow"]), expected)
    assert_same_weights(train(recipe, [*SETTINGS, "rewards=mine.py:alarmed", "out=alarmed"]), expected)


def test_groups_are_scored_while_others_decode(recipe, monkeypatch):
    """The first reward does not return until the engine has taken another step."""
    scoring, decoded, step = threading.Event(), threading.Event(), DecodingEngine.step

    def watch(self):
        if scoring.wait(0.01 * (not scoring.is_set())):
            decoded.set()
        return step(self)

    def reward(completions):
        scoring.set()
        return [float(decoded.wait(20))] * len(completions)

    monkeypatch.setattr(DecodingEngine, "step", watch)
    monkeypatch.setattr("tests.smoke_reward.patient", reward, raising=False)
    rows = metrics(train(recipe, [*SETTINGS, "steps=1", "rewards=tests.smoke_reward:patient"]))
    assert rows[1]["reward/mean"] == 1


def test_a_process_with_its_share_decodes_later_steps_until_the_others_are_ready(recipe, monkeypatch):
    def first_step_s_tokens(out):
        row = metrics(train(recipe, [*SETTINGS, "steps=3", f"out={out}"]))[1]
        return round(row["tokens_per_second"] * row["time/sample"])

    def beside_a_slower_one(mine):
        times_ready.extend(filter(None, mine))
        return [*mine, len(times_ready) > 2]

    alone, times_ready = first_step_s_tokens("alone"), []
    monkeypatch.setattr("rlmath.train.collecting.streaming.gather_object", beside_a_slower_one)
    assert first_step_s_tokens("waiting") > alone


def test_a_long_step_shows_its_progress(recipe, monkeypatch, capsys):
    monkeypatch.setattr("rlmath.train.progress.SECONDS_BETWEEN_UPDATES", {True: 0, False: 0})
    row = metrics(train(recipe, [*SETTINGS, "steps=1"]))[1]
    lines = re.findall(r"sampling: (\d+) tokens, [\d,]+ a second, batch (\d+)", capsys.readouterr().out)
    totals, batches = np.array(lines, int).T
    assert len(lines) > 1 and np.array_equal(totals, batches.cumsum())
    assert batches.mean() == pytest.approx(row["decode_batch"])


def stop_while_sampling(recipe, overrides, monkeypatch, step=3):
    """Sends SIGTERM at that step's second decoding step. Returns how many more were taken."""
    count, decode = Counter(), DecodingEngine.step

    def watch(self):
        count[self.version] += 1
        if count[step - 1] == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return decode(self)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(DecodingEngine, "step", watch)
        train(recipe, overrides)
    assert stop.value.code == 128 + signal.SIGTERM
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [f"step-{step - 1}"]
    return count[step - 1] - 2


@pytest.mark.parametrize("resumed_lag", [0, 1, 2, 4])
def test_sigterm_saves_what_is_in_flight_and_the_lag_may_then_change(
    recipe, resumed_lag, learned, monkeypatch
):
    assert stop_while_sampling(recipe, SETTINGS, monkeypatch) == 0
    stored = load_file("run/checkpoints/step-2/in_flight-0.safetensors")
    begun = [array.tolist() for name, array in stored.items() if name.endswith("/tokens")]
    assert len(begun) >= 12

    rows = metrics(train(recipe, [*SETTINGS, f"rollout.max_lag={resumed_lag}"]))
    assert [row["step"] for row in rows] == list(range(7))
    assert max(row["lag/max"] for row in rows[3:]) <= resumed_lag
    assert_every_group_reached_one_step(6)
    later = [example.rollout.tokens for step in range(3, 7) for example in learned[step]]
    if resumed_lag >= 2:
        assert all(any(whole[: len(start)] == start for whole in later) for start in begun)


def test_without_lag_sigterm_stops_sampling_and_changes_nothing(recipe, monkeypatch):
    settings = [*SETTINGS, "rollout.max_lag=0", "steps=4"]
    assert stop_while_sampling(recipe, settings, monkeypatch) == 0
    assert not list(Path("run/checkpoints/step-2").glob("in_flight*"))
    assert_same_weights(train(recipe, settings), train(recipe, [*settings, "out=alone"]))


def test_a_reward_that_fails_in_the_background_loses_no_step_and_no_group(recipe, monkeypatch):
    settings = [*SETTINGS, "rewards=mine.py:flaky"]
    monkeypatch.setenv("FAULT", "1")
    with pytest.raises(UserError, match="reward 'flaky' raised ConnectionError") as failure:
        train(recipe, settings)
    assert any(note.startswith("Saved step") for note in failure.value.__notes__)
    (batch,) = Path("run/rollouts").glob("failed-step-*/rollouts.jsonl")
    assert [json.loads(line).keys() >= {"response"} for line in batch.read_bytes().splitlines()] == [True] * 4
    monkeypatch.delenv("FAULT")
    train(recipe, settings)
    assert_every_group_reached_one_step(6)


def test_groups_in_flight_start_again_if_their_problems_have_changed(recipe, monkeypatch):
    stop_while_sampling(recipe, SETTINGS, monkeypatch)
    Path("tiny.csv").write_text("problem,answer\n1+1=,2\n2+2=,4\n")
    train(recipe, SETTINGS)
    last = [json.loads(line) for line in Path("run/rollouts/step-3/rollouts.jsonl").read_bytes().splitlines()]
    assert {row["question"] for row in last} <= {"1+1=", "2+2="}
    assert metrics("run")[3]["lag/max"] == 0


def test_lag_without_importance_weights_is_refused(recipe):
    with pytest.raises(UserError, match="importance_cap"):
        train(recipe, [*SETTINGS, "algorithm.importance_cap=null"])
