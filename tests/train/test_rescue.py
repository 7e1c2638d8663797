"""A run that fails keeps its last finished step. An undisturbed run is the oracle of the resumed one."""

import json
from pathlib import Path

import pytest
import torch

from rlmath.errors import UserError
from rlmath.train import loop, train
from rlmath.train.collecting.rounds import RoundCollector
from rlmath.train.learning.trainee import Trainee
from rlmath.train.recorder import Recorder
from tests import forks
from tests.runs import PPO, TWO_LAYERS, metrics, weights

MINE = """
import concurrent.futures, os, signal, time

def divide():
    return 1 / 0

def reward(completion_ids, trainer_state):
    step, _, fault = os.environ.get("FAULT", "").partition(":")
    if step == str(trainer_state.global_step):
        if fault == "interrupt":
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        if fault == "hang":
            concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 9999).result()
        return [divide() if fault == "raise" else float("nan") for _ in completion_ids]
    return [ids[0] / 256 for ids in completion_ids]
"""
SETTINGS = [*TWO_LAYERS, "rewards=mine.py:reward", "steps=5", "checkpoint.every=99", "eval.limit=2"]


@pytest.fixture(autouse=True)
def mine(in_a_fresh_folder):
    Path("mine.py").write_text(MINE)


def saved_steps(folder="run"):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(folder).glob("checkpoints/*"))


def failed_batch(step, folder="run"):
    lines = Path(folder, f"rollouts/failed-step-{step}/rollouts.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def assert_same_run(folder, expected):
    assert metrics(folder, timings=False) == metrics(expected, timings=False)
    torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=0)
    for file in Path(expected).glob("*/step-*/*.jsonl"):
        assert (folder / file.relative_to(expected)).read_bytes() == file.read_bytes()


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_whatever_stops_a_run_between_updates_costs_no_step(recipe):
    settings = [*SETTINGS, *PPO, "algorithm.epochs=1"]

    def stops(kind, message, patches=(), fault=""):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(kind, match=message):
            patch.setenv("FAULT", fault)
            for arguments in patches:
                patch.setattr(*arguments)
            train(recipe, settings)
        return saved_steps()[-1:]

    assert stops(UserError, "(?s)At step 1.* nan.*failed-step-1/rollouts.jsonl", fault="0:nan") == []
    assert stops(UserError, "(?s)At step 2.*Saved step 1.*failed-step-2", fault="1:raise") == [1]
    assert [row.keys() & {"question", "response", "rewards"} for row in failed_batch(2)] == [
        {"question", "response"}
    ] * 12
    assert stops(SystemExit, "Saved step 2", fault="2:interrupt") == [2]
    for _ in range(2):
        assert stops(RuntimeError, "no eval", [(loop, "evaluate", raising(RuntimeError("no eval")))]) == [3]

    collect, record = RoundCollector.collect, Recorder.record

    def runs_out(self, step):
        if step == 5:
            self.sampler.finish = raising(torch.OutOfMemoryError())
        return collect(self, step)

    def loses_its_tracker(self, step, row):
        self.trackers.log = raising(RuntimeError("no tracker"))
        record(self, step, row)

    assert stops(UserError, "out of memory", [(RoundCollector, "collect", runs_out)]) == [4]
    assert stops(RuntimeError, "Saved step 5", [(Recorder, "record", loses_its_tracker)]) == [5]
    assert_same_run(train(recipe, settings), train(recipe, [*settings, "out=calm"]))


def test_weights_from_the_middle_of_an_update_are_never_saved(recipe, monkeypatch):
    step = Trainee.step

    def fails_at_the_third(self, rate):
        step(self, rate)
        return 1 / (3 - self.steps_taken)

    monkeypatch.setattr(Trainee, "step", fails_at_the_third)
    with pytest.raises(ZeroDivisionError, match="failed-step-2"):
        train(recipe, [*SETTINGS, "algorithm.minibatches=2"])
    assert saved_steps() == [] and len(failed_batch(2)) == 12


def test_a_failed_save_does_not_hide_the_first_error(recipe, monkeypatch):
    monkeypatch.setenv("FAULT", "1:raise")
    monkeypatch.setattr(loop, "seal_together", raising(OSError("no room")))
    with pytest.raises(UserError, match=r"(?s)ZeroDivisionError.*could not be saved.*no room"):
        train(recipe, SETTINGS)
    assert saved_steps() == [] and len(failed_batch(2)) == 12


def test_the_command_saves_and_exits_though_a_reward_never_returns(recipe):
    reward = "rewards={function: 'mine.py:reward', timeout: 2}"
    arguments = ["train", recipe, *SETTINGS, reward, "eval.benchmarks=[]"]
    process = forks.start(forks.module, "rlmath", *arguments, output="output", FAULT="1:hang")
    process.join(300)
    process.kill()
    assert (process.exitcode, saved_steps()) == (1, [1])
    assert Path("output").read_text().splitlines()[-3:] == [
        "Error: At step 2, reward 'reward' ran past its timeout of 2 s.",
        "Saved step 1. Run the same command to resume.",
        "The failing batch is in run/rollouts/failed-step-2/rollouts.jsonl.",
    ]


def test_a_reward_that_fails_on_one_rank_stops_and_saves_on_all(recipe):
    settings = {"FSDP_VERSION": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    with forks.without_a_launcher(2, forks.module, "tests.train.failing_ranks", **settings) as ranks:
        assert forks.exit_codes(ranks) == [0, 0], Path("output").read_text()
    for shards in ("true", "false"):
        assert_same_run(Path(f"run-{shards}"), f"calm-{shards}")
        assert len(failed_batch(2, f"run-{shards}")) == 4
