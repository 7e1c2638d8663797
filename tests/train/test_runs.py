import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from rlmath.errors import UserError
from rlmath.evaluation.command import evaluate_model
from rlmath.recipe.reading import load_recipe
from rlmath.recipe.schema import EvalSpec
from rlmath.report import write_report
from rlmath.run.folder import RunFolder
from rlmath.train import train
from rlmath.train.collecting.draws import task_index
from rlmath.train.learning.learner import Learner
from tests.helpers import TINY_KIMI, make_policy
from tests.runs import KIMI, MISTRAL, WARM_START, metrics, weights, write_recipe

pytestmark = pytest.mark.usefixtures("two_layers")


def test_a_run_folder_holds_what_the_manual_says(tmp_path, capsys, monkeypatch):
    """Unlike the rest, with all four layers and a report."""
    monkeypatch.setattr("rlmath.train.recorder.write_report", write_report)
    recipe = write_recipe(tmp_path)
    folder = train(yaml.safe_load(Path(recipe).read_text()), ["checkpoint.every=1"])
    assert (folder / "report.html").is_file()
    rows = metrics(folder)

    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4]
    assert [row["step"] for row in rows if "eval/arithmetic_test/accuracy" in row] == [0, 3, 4]
    assert all(0 < row["reward/mean"] == row["reward/even_tokens"] < 1 for row in rows)
    assert all(row["grad_norm"] > 0 and row["logprob_gap/max"] < 1e-4 for row in rows[1:])
    assert rows[1]["kl/reference"] == 0 < rows[4]["kl/reference"]
    manual = (Path(__file__).parents[2] / "docs/runs.md").read_text()
    for key in rows[4]:
        assert f"`{key.replace('arithmetic_test', '<benchmark>').replace('even_tokens', '<name>')}`" in manual

    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-3", "step-4"]
    assert len((folder / "evals/step-3/arithmetic_test.jsonl").read_text().splitlines()) == 10
    assert load_recipe(folder / "recipe.yaml") == load_recipe(recipe, ["checkpoint.every=1"])
    assert "before RL" in capsys.readouterr().out


def test_a_tilde_in_out_means_the_home_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert train(recipe, ["out=~/run", "steps=1"]) == tmp_path / "home/run"
    evaluate_model(
        "~/run/model", EvalSpec(benchmarks="arithmetic_test", limit=1, max_new_tokens=2), 0, Path("~/eval")
    )
    assert (tmp_path / "home/eval/results.json").is_file() and not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.lora.rank=2", WARM_START],
        [MISTRAL, WARM_START, "algorithm.minibatches=2"],
        KIMI,
    ],
    ids=["lora", "mistral", "kimi"],
)
def test_a_run_that_dies_while_saving_resumes_to_the_same_bits(recipe, overrides, monkeypatch):
    """The set-ups that test_kills.py leaves out."""
    whole = train(recipe, [*overrides, "out=whole"])
    save = Learner.save

    def die_at_step_4(self, folder):
        if "step-4" in folder.name:
            raise KeyboardInterrupt
        save(self, folder)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "save", die_at_step_4)
        train(recipe, overrides)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    before = [json.loads(x) for x in Path("run/metrics.jsonl").read_text().splitlines()[:3]]

    resumed = train(recipe, overrides)
    assert metrics(resumed)[:3] == before
    assert metrics(resumed, timings=False) == metrics(whole, timings=False)
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize("average", ["sequence", "token"])
def test_the_micro_batch_size_and_evals_do_not_change_training(recipe, average):
    shared = [f"algorithm.average={average}", "algorithm.epochs=2", "algorithm.minibatches=2", "steps=2"]
    one = metrics(train(recipe, [*shared, "out=one"]))
    many = metrics(train(recipe, [*shared, "learner.micro_batch_tokens=20", "eval.every=1"]))
    assert one[1]["clip_fraction"] > 0
    for key in ("reward/mean", "grad_norm", "loss", "entropy", "kl/reference", "clip_fraction"):
        assert many[2][key] == pytest.approx(one[2][key], rel=1e-3, abs=1e-6)


def test_a_reward_gets_whole_groups_and_their_columns(recipe):
    Path("sums.jsonl").write_text('{"problem": "1+1=", "answer": 2, "solution": "Easy.", "level": 5}\n')
    Path("spy.py").write_text(
        "import json\n"
        "def spy(trainer_state, log_metric, log_extra, **columns):\n"
        "    json.dump(columns, open('seen.json', 'w'), default=str)\n"
        "    log_extra('place', list(range(12)))\n"
        "    return [None] * len(columns['completions'])\n"
    )
    folder = train(recipe, ["data.train=sums.jsonl", "rewards=spy.py:spy", "steps=1"])
    seen = json.loads(Path("seen.json").read_text())
    assert seen["prompts"] == [[{"role": "user", "content": "1+1="}]] * 12
    assert {message["role"] for (message,) in seen["completions"]} == {"assistant"}
    expected = {"problem": "1+1=", "answer": "2", "solution": "2", "worked_solution": "Easy.", "level": 5}
    assert {name: seen[name] for name in expected} == {name: [value] * 12 for name, value in expected.items()}
    assert metrics(folder)[1]["reward/mean"] is None
    saved = map(json.loads, (folder / "rollouts/step-1/rollouts.jsonl").read_bytes().splitlines())
    assert [(row["response"], row["extras"]["place"]) for row in saved] == [
        (message["content"], place) for place, (message,) in enumerate(seen["completions"])
    ]


def test_a_column_named_worked_solution_reaches_rewards(recipe):
    Path("sums.csv").write_text("problem,answer,worked_solution\n1+1=,2,Easy.\n")
    Path("spy.py").write_text(
        "def spy(completions, worked_solution): return [float(x == 'Easy.') for x in worked_solution]"
    )
    folder = train(recipe, ["data.train=sums.csv", "rewards=spy.py:spy", "steps=1"])
    assert metrics(folder)[1]["reward/mean"] == 1


def test_a_run_can_grow_but_not_change(recipe, capsys):
    train(recipe, ["steps=1"])
    with pytest.raises(UserError, match=r"a different seed, optimizer\.learning_rate\."):
        train(recipe, ["seed=1", "optimizer.learning_rate=1"])
    folder = RunFolder(Path("run"))
    with (
        folder.claim(load_recipe(recipe), 1, folder.stamp()),
        pytest.raises(UserError, match="Another run is"),
    ):
        train(recipe)
    assert len(metrics(train(recipe, ["steps=2", "eval.limit=2"]))) == 3
    assert "(step 0 had other eval settings)" in capsys.readouterr().out.splitlines()[-2]
    with pytest.raises(UserError, match="already at step 2"):
        train(recipe, ["steps=1"])
    saved = Path("run/recipe.yaml")
    saved.write_text(saved.read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(UserError, match="a different seed"):
        train(saved)


@pytest.mark.parametrize("first_run", [[], ["model.lora.rank=2", WARM_START]], ids=["full", "adapter"])
def test_a_run_outlives_the_checkpoint_that_it_started_from(recipe, first_run):
    train(recipe, [*first_run, "out=first", "steps=1"])
    second = ["model.path=first/checkpoints/step-1", "model.lora.rank=2"]
    whole = train(recipe, [*second, "out=whole", "steps=2"])
    train(recipe, [*second, "steps=1"])
    train(recipe, [*first_run, "out=first", "steps=2", "checkpoint.keep=1"])
    assert not Path("first/checkpoints/step-1").exists()
    assert metrics(train(recipe, [*second, "steps=2"]), False)[2] == metrics(whole, False)[2]


@pytest.mark.parametrize("template", ["New. {{ messages[-1].content }}", None])
def test_a_named_tokenizer_replaces_that_of_another_run(recipe, template):
    train(recipe, ["out=first", "steps=1"])
    tokenizer = AutoTokenizer.from_pretrained("first/model")
    original, tokenizer.chat_template = tokenizer.chat_template, template
    tokenizer.save_pretrained("named")
    for steps in (1, 2):
        folder = train(recipe, ["model.path=first/model", "model.tokenizer=named", f"steps={steps}"])
        assert AutoTokenizer.from_pretrained(folder / "model").chat_template == template
        shutil.rmtree("named", ignore_errors=True)
    assert AutoTokenizer.from_pretrained("first/model").chat_template == original


def test_resuming_notices_other_data_and_another_reference(recipe, caplog):
    def write(answer, scale):
        Path("sums.csv").write_text(f"problem,answer\n1+1=,{answer}\n")
        policy = make_policy(TINY_KIMI | {"initializer_range": scale})
        policy.stock.save_pretrained("base", save_original_format=False)
        policy.source.tokenizer.save_pretrained("base")

    overrides = ["model.path=base", "data.train=sums.csv"]
    write(2, 0.1)
    train(recipe, [*overrides, "steps=1"])
    assert "data has changed" not in caplog.text
    write(3, 0.1)
    train(recipe, [*overrides, "steps=2"])
    assert "data has changed" in caplog.text
    write(3, 0.2)
    with pytest.raises(UserError, match="KL reference, has changed"):
        train(recipe, [*overrides, "steps=3"])


@pytest.mark.parametrize(
    "overrides", [[WARM_START, "warm_start.learning_rate=1e38"], ["optimizer.learning_rate=1e38"]]
)
def test_a_run_that_diverges_stops(recipe, overrides):
    with pytest.raises(UserError, match="diverged"):
        train(recipe, overrides)
    assert not Path("run/model").exists()


def test_a_failing_reward_stops_the_run_and_leaves_the_checkpoint_whole(recipe):
    reward = (
        "def shaky(completion_ids, trainer_state):\n    return [ids[0] / ({}) for ids in completion_ids]\n"
    )
    Path("shaky.py").write_text(reward.format("trainer_state.global_step < 2"))
    with pytest.raises(UserError, match=r"reward 'shaky' raised ZeroDivisionError .* sample 0"):
        train(recipe, ["rewards=shaky.py:shaky"])
    Path("shaky.py").write_text(reward.format("1"))
    resumed, whole = (train(recipe, ["rewards=shaky.py:shaky", f"out={out}"]) for out in ("run", "whole"))
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


def test_someone_else_s_files_are_left_alone(recipe):
    recipe = recipe.rename("recipe.yaml")
    with pytest.raises(UserError, match="not a run folder"):
        train(recipe, ["out=."])


def test_each_epoch_visits_every_problem_once():
    order = [task_index(7, number, seed=0) for number in range(21)]
    epochs = [tuple(order[start : start + 7]) for start in (0, 7, 14)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert len(set(epochs)) == 3
