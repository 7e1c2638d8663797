"""Runs that the first release wrote open whole, wherever they are moved to. That release is the oracle."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlmath.train import train
from tests.release import stored_runs
from tests.release.stored_runs import MODELS, RUNS, read_metrics, read_rows, read_weights, rlmath

STORED = Path(__file__).parent / "format1"


@pytest.fixture(params=RUNS)
def run(request, tmp_path, monkeypatch):
    """One run, copied without the others into a fresh working folder."""
    others = shutil.ignore_patterns(*set(RUNS) - {request.param})
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved", ignore=others))
    # A GPU samples other tokens.
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    return request.param


@pytest.fixture
def expected(run):
    return json.loads((STORED / f"expected/{run}.json").read_text())


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing them would take most of a tiny run's time."""
    monkeypatch.setattr("rlmath.report.draw_charts", lambda _: {})


def assert_has_metrics(rows, expected):
    """A later release may log more, but not less."""
    for row, wanted in zip(rows, expected, strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-5)


def flat(tensors):
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("recipe", ["the user's", "the run's"])
def test_it_resumes_to_where_its_own_release_did(run, expected, recipe, no_charts):
    if recipe == "the user's":
        stored_runs.train_from_the_users_recipe(run)
    else:
        train(f"{run}/recipe.yaml", ["steps=4"])

    # Their timings show that the first steps were kept, and not trained again.
    assert read_rows(f"{run}/metrics.jsonl")[:3] == read_rows(STORED / run / "metrics.jsonl")
    assert_has_metrics(read_metrics(run), expected["resumed"])
    reached, wanted = read_weights(f"{run}/model"), load_file(STORED / f"expected/{run}-resumed.safetensors")
    assert reached.keys() == wanted.keys()
    update = flat(wanted) - flat(read_weights(STORED / run / "model"))
    assert (flat(reached) - flat(wanted)).norm() < 1e-3 * update.norm()


def test_it_resumes_with_lag(run, no_charts):
    train(f"{run}/recipe.yaml", ["steps=5", "rollout.max_lag=2"])
    rows = read_rows(f"{run}/metrics.jsonl")
    assert rows[:3] == read_rows(STORED / run / "metrics.jsonl")
    assert [row["step"] for row in rows[3:]] == [3, 4, 5]
    assert rows[3]["lag/max"] == 0 < max(row["lag/max"] for row in rows[4:]) <= 2


def test_a_run_of_a_family_that_has_since_moved_to_the_engine_resumes(tmp_path, monkeypatch, no_charts):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved", ignore=shutil.ignore_patterns(*RUNS)))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    reached = read_weights(train("tiny.yaml", stored_runs.OTHER_FAMILY) / "model")
    wanted = load_file(STORED / "expected/qwen-resumed.safetensors")
    assert reached.keys() == wanted.keys()
    update = flat(wanted) - flat(read_weights(STORED / "qwen/model"))
    assert (flat(reached) - flat(wanted)).norm() < 1e-3 * update.norm()


@pytest.mark.parametrize("model", MODELS)
def test_its_models_evaluate_export_and_start_a_run_and_stay_as_they_are(run, expected, model, no_charts):
    assert stored_runs.evaluate(f"{run}/{model}") == expected["eval"]
    exported = load_file(STORED / f"expected/{run}-exported.safetensors")
    # Merging an adapter on another CPU may round a weight to the next bf16 value.
    torch.testing.assert_close(stored_runs.export(f"{run}/{model}"), exported, rtol=2**-7, atol=1e-6)
    assert_has_metrics(stored_runs.start_from(f"{run}/{model}"), expected["started_from"])
    assert contents(Path(run)) == contents(STORED / run)


def test_its_report_gives_its_results_and_samples(run, expected):
    def figures(summary):
        return re.findall(r"step \d+|[\d.]+%", summary)[:2]

    assert figures(rlmath("report", run)) == figures(expected["report"])
    page = Path(run, "report.html").read_text(encoding="utf-8")
    assert "data:image/png" in page
    assert all(problem in page for problem in ("2+1=", "1+4=", "0+4="))
    trained_on = read_rows(f"{run}/rollouts/step-2/rollouts.jsonl")[0]["question"]
    assert trained_on in page.partition("From training")[2]
