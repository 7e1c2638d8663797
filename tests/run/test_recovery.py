import errno
import json
import os
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from rlmath.errors import UserError
from rlmath.prompting.tokenizer import byte_tokenizer
from rlmath.run.export import export
from rlmath.run.folder import RunFolder
from rlmath.run.resume import seal
from rlmath.train import train
from rlmath.train.inputs import load_inputs
from rlmath.train.learning.learner import Learner
from tests.runs import ROOT

pytestmark = pytest.mark.usefixtures("two_layers")


def final_weights(folder):
    return (Path(folder) / "model/model.safetensors").read_bytes()


def checkpoints():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_an_update_saves_that_step_and_exits(recipe, number, monkeypatch):
    update, handler = Learner.update, signal.getsignal(number)

    def interrupted(self, examples, step):
        if step == 3:
            os.kill(os.getpid(), number)
        return update(self, examples, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(Learner, "update", interrupted)
        train(recipe)
    assert (stop.value.code, checkpoints(), signal.getsignal(number)) == (
        128 + number,
        ["step-2", "step-3"],
        handler,
    )
    assert final_weights(train(recipe)) == final_weights(train(recipe, ["out=whole"]))


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(recipe, caplog):
    expected = final_weights(train(recipe))
    file = Path("run/checkpoints/step-4/optimizer.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert final_weights(train(recipe)) == expected
    assert "step-4 is damaged" in caplog.text
    assert [name.split("-")[0] for name in checkpoints()] == ["damaged", "step", "step"]

    for step in (2, 4):
        Path(f"run/checkpoints/step-{step}/model.safetensors").unlink()
    with pytest.raises(UserError, match="Every checkpoint"):
        train(recipe)


def test_a_full_disk_leaves_the_last_checkpoint_whole(recipe, monkeypatch):
    def no_space(self, folder):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train(recipe, ["steps=2"])
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"step-4: .*No space left"):
        patch.setattr(Learner, "save", no_space)
        train(recipe, ["checkpoint.keep=1"])
    assert checkpoints() == ["step-2"]
    assert final_weights(train(recipe)) == final_weights(train(recipe, ["out=whole"]))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "The disk is full"),
        (torch.OutOfMemoryError("CUDA out of memory."), "Lower learner.micro_batch_tokens"),
    ],
)
def test_running_out_of_room_between_checkpoints_names_the_fix(recipe, error, message, monkeypatch):
    monkeypatch.setattr(Learner, "update", Mock(side_effect=error))
    with pytest.raises(UserError, match=message):
        train(recipe)


def test_the_best_checkpoint_outlasts_the_others():
    folder = RunFolder(Path("run"))
    for step in range(1, 6):
        folder.checkpoint(step).mkdir(parents=True)
    accuracies = {0: 0.9, 1: 0.2, 2: 0.6, 4: 0.5}
    rows = [{"step": step, "eval/sums/accuracy": accuracy} for step, accuracy in accuracies.items()]
    folder.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    folder.prune_checkpoints(keep=1, best="sums")
    assert checkpoints() == ["step-2", "step-5"]


def test_a_run_that_finishes_while_another_starts_is_not_overwritten(recipe, monkeypatch):
    def load_slowly(*args, **kwargs):
        monkeypatch.setattr("rlmath.train.checks.load_inputs", load_inputs)
        train(recipe, ["steps=1"])
        return load_inputs(*args, **kwargs)

    monkeypatch.setattr("rlmath.train.checks.load_inputs", load_slowly)
    with pytest.raises(UserError, match="while this one was starting"):
        train(recipe, ["steps=1", "seed=1"])
    assert RunFolder(Path("run")).checkpoint_steps() == [1]


def test_starting_over_forgets_the_earlier_model_s_evals(recipe):
    stale = train(recipe, ["steps=0"]) / "evals/step-0/other.jsonl"
    stale.touch()
    train(recipe, ["steps=0", "seed=1"])
    assert stale.parent.exists() and not stale.exists()


def test_a_checkpoint_of_a_later_format_is_refused(recipe):
    checkpoint = train(recipe, ["steps=1"]) / "checkpoints/step-1"
    (checkpoint / "rlmath.json").write_text('{"format_version": 99}')
    (checkpoint / "checksums.json").unlink()
    seal(checkpoint)
    with pytest.raises(UserError, match="format version 99"):
        train(recipe, ["steps=2"])


def test_a_tokenizer_with_several_chat_templates_is_saved_resumed_and_exported_in_place(recipe, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tools": "{{ tools }}"}
    tokenizer.save_pretrained("tokenizer")
    for steps in (1, 2):
        model = train(recipe, [f"steps={steps}", "model.tokenizer=tokenizer"]).resolve() / "model"
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    export(str(model), Path())
    assert Path("additional_chat_templates/tools.jinja").exists() and Path("model.safetensors").exists()
    assert not Path(".export").exists()


def test_rewards_that_all_abstain_are_pointed_out(recipe, caplog):
    Path("mine.py").write_text("def never(completions):\n    return [None] * len(completions)\n")
    train(recipe, ["steps=1", "rewards=mine.py:never"])
    assert "teaches nothing" in caplog.text


def test_a_reward_s_misspelt_column_is_caught_before_the_run_starts(recipe):
    Path("mine.py").write_text("def reward(completions, anser):\n    return []\n")
    with pytest.raises(UserError, match="Did you mean 'answer'"):
        train(recipe, ["rewards=mine.py:reward"])
    assert not Path("run").exists()


def test_a_run_folder_of_a_later_format_is_refused_untouched(recipe):
    Path("run").mkdir()
    Path("run/recipe.yaml").write_text("# rlmath run folder, format 3\nnew_key: 1\n")
    with pytest.raises(UserError, match=r"run has format version 3.*Upgrade rlmath"):
        train(recipe)
    assert list(Path("run").iterdir()) == [Path("run/recipe.yaml")]


def test_a_reward_s_retries_and_timeout_may_change_but_not_its_weight_or_a_dropped_key(recipe):
    def reward(settings):
        return f"rewards={{function: {ROOT}/tests/smoke_reward.py:even_tokens, {settings}}}"

    train(recipe, ["steps=1", "algorithm.minibatches=2"])
    train(recipe, ["steps=2", "algorithm.minibatches=2", reward("retries: 2, timeout: 60")])
    assert checkpoints() == ["step-1", "step-2"]
    with pytest.raises(UserError, match=r"a different rewards, algorithm\.minibatches\."):
        train(recipe, [reward("weight: 2")])


def test_metrics_are_read_past_blank_lines_and_a_torn_end_and_a_bad_row_is_named():
    folder = RunFolder(Path())
    folder.metrics_file.write_bytes(b'{"step": 0}\r\n\n{"step": 1}\n{"step": 2, "\xc3')
    assert folder.read_metrics() == [{"step": 0}, {"step": 1}]
    folder.metrics_file.write_bytes(b'{"step": 0}\n{"loss": 1}\n')
    with pytest.raises(UserError, match="line 2 is not a JSON object with a step"):
        folder.read_metrics()
