import json
from pathlib import Path

import pytest

from rlmath.config import EvalSpec
from rlmath.data.problems import Problem
from rlmath.errors import UserError
from rlmath.evaluation.benchmarks import Benchmark, evaluate, summarize
from rlmath.evaluation.command import evaluate_model
from rlmath.evaluation.tasks import Task
from rlmath.model.chat import encode_texts
from rlmath.model.tokenizer import byte_tokenizer
from rlmath.rollout.interface import Rollout, SamplingParams
from tests.helpers import TINY_KIMI, make_policy


def test_accuracy_is_the_mean_verdict_over_problems_and_samples():
    tokenizer = byte_tokenizer()
    replies = {
        1: ["\\boxed{25}", "\\boxed{26}"],
        2: ["\\boxed{0.5}", "\\boxed{1/2}"],
        3: ["It is", "\\boxed{7}"],
    }

    class Scripted:
        def sample(self, requests, params):
            return [
                [
                    Rollout(request.prompt, ids, None, None, "stop" if len(ids) != 5 else "length")
                    for ids in encode_texts(tokenizer, replies[request.prompt[0]][: request.samples])
                ]
                for request in requests
            ]

    tasks = [
        Task(Problem("?", gold, ""), "?", [n]) for n, gold in enumerate(["025", "\\frac12", "8"], start=1)
    ]
    graded = evaluate(
        Scripted(), tokenizer, [Benchmark("a", tasks, 2), Benchmark("b", tasks[:1], 1)], SamplingParams(5), 0
    )

    assert [sample.correct for sample in graded["a"]] == [True, False, True, True, False, False]
    summary = summarize(graded["a"])
    assert (summary["accuracy"], summary["problems"], summary["samples"], summary["truncated"]) == (
        0.5,
        3,
        2,
        0.5,
    )
    assert summarize(graded["b"])["accuracy"] == 1


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_policy(TINY_KIMI | {"model_max_length": 40}).save(tmp_path / "model", "")
    Path("sums.csv").write_text("problem,answer\n1+1=,2\n2+2=,4\n3+3=,6\n")
    return "model"


def test_a_file_is_named_by_its_stem_and_earlier_results_are_kept(model):
    for number in (1, 2):
        summary = evaluate_model(model, EvalSpec(benchmarks="sums.csv", samples=number, limit=2), 0, None)
        assert summary.endswith(f"eval-{number}")
    for number in (1, 2):
        assert json.loads(Path(f"runs/eval-{number}/results.json").read_text())["sums"]["problems"] == 2
        assert len(Path(f"runs/eval-{number}/sums.jsonl").read_text().splitlines()) == 2 * number


def test_a_second_eval_into_a_folder_adds_to_its_results(model):
    for benchmark in ("sums.csv", "arithmetic_test"):
        evaluate_model(model, EvalSpec(benchmarks=benchmark, limit=1), 0, Path("scores"))
    assert list(json.loads(Path("scores/results.json").read_text())) == ["sums", "arithmetic_test"]


def test_a_prompt_past_the_length_limit_is_named(model):
    with pytest.raises(UserError, match=r"sums.csv, row 1: .* length limit of 40\. Lower --max-new-tokens"):
        evaluate_model(model, EvalSpec(benchmarks="sums.csv", max_new_tokens=35), 0, None)


def test_the_samples_never_overwrite_the_benchmark(model):
    Path("sums.jsonl").write_text('{"problem": "1+1=", "answer": 2}')
    with pytest.raises(UserError, match="would overwrite"):
        evaluate_model(model, EvalSpec(benchmarks="sums.jsonl"), 0, Path())
