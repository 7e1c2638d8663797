"""Loads benchmarks, samples answers to them, and grades those with the verifier."""

import json
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import PreTrainedTokenizerBase

from rlmath.config import EvalSpec
from rlmath.data.problems import Problem
from rlmath.data.sources import load_problems, source_name
from rlmath.errors import UserError
from rlmath.evaluation.tasks import Task, check_context, make_tasks
from rlmath.model.chat import decode
from rlmath.model.source import ModelSource
from rlmath.rollout.interface import Request, Rollout, Sampler, SamplingParams
from rlmath.seeds import Stream
from rlmath.verify import verify


@dataclass(frozen=True)
class Benchmark:
    name: str
    tasks: list[Task]
    samples: int


@dataclass(frozen=True)
class GradedSample:
    problem_index: int
    sample_index: int
    question: str
    gold: str
    response: str
    answer: str | None
    correct: bool
    reason: str
    tokens: int
    truncated: bool


Graded = dict[str, list[GradedSample]]


def load_benchmarks(
    spec: EvalSpec, source: ModelSource, instruction: str, max_new_tokens: int, setting: str
) -> list[Benchmark]:
    """`setting` is what the user calls `max_new_tokens`."""
    benchmarks: dict[str, Benchmark] = {}
    for entry in spec.benchmarks:
        name = source_name(entry.source)
        if name in benchmarks:
            raise UserError(
                f"Two benchmarks are named '{name}'. List each once, and give files distinct names."
            )
        tasks = make_tasks(load_problems(entry.source, "test")[: spec.limit], source, instruction)
        check_context(tasks, source, max_new_tokens, setting)
        benchmarks[name] = Benchmark(name, tasks, entry.samples or spec.samples)
    return list(benchmarks.values())


def evaluate(
    sampler: Sampler,
    tokenizer: PreTrainedTokenizerBase,
    benchmarks: Sequence[Benchmark],
    params: SamplingParams,
    seed: int,
) -> Graded:
    """Processes share the problems, and each gets every result. All benchmarks decode in one batch."""
    state = PartialState()
    jobs = [(benchmark, index) for benchmark in benchmarks for index in range(len(benchmark.tasks))]
    jobs = jobs[state.process_index :: state.num_processes]
    requests = [
        Request(b.tasks[index].tokens, b.samples, (seed, Stream.EVAL, zlib.crc32(b.name.encode()), index))
        for b, index in jobs
    ]
    mine = [
        (benchmark.name, sample)
        for (benchmark, index), group in zip(jobs, sampler.sample(requests, params), strict=True)
        for sample in _grade(benchmark.tasks[index].problem, index, group, tokenizer)
    ]
    graded: Graded = {benchmark.name: [] for benchmark in benchmarks}
    for name, sample in sorted(gather_object(mine), key=lambda pair: pair[1].problem_index):
        graded[name].append(sample)
    return graded


def _grade(
    problem: Problem, index: int, group: list[Rollout], tokenizer: PreTrainedTokenizerBase
) -> list[GradedSample]:
    samples = []
    for number, (rollout, text) in enumerate(
        zip(group, decode(tokenizer, [r.tokens for r in group]), strict=True)
    ):
        verdict = verify(response=text, gold=problem.answer, question=problem.text)
        samples.append(
            GradedSample(
                problem_index=index,
                sample_index=number,
                question=problem.text,
                gold=problem.answer,
                response=text,
                answer=verdict.answer,
                correct=bool(verdict),
                reason=str(verdict.reason),
                tokens=len(rollout.tokens),
                truncated=rollout.stop_reason == "length",
            )
        )
    return samples


def summarize(samples: Sequence[GradedSample]) -> dict[str, Any]:
    problems = len({sample.problem_index for sample in samples})
    return {
        "accuracy": fmean(sample.correct for sample in samples),
        "problems": problems,
        "samples": len(samples) // problems,
        "truncated": fmean(sample.truncated for sample in samples),
        "mean_tokens": fmean(sample.tokens for sample in samples),
        "reasons": dict(Counter(sample.reason for sample in samples).most_common()),
    }


def read_results(folder: Path) -> dict[str, dict[str, Any]]:
    file = folder / "results.json"
    try:
        results = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError:
        results = None
    if not isinstance(results, dict):
        raise UserError(f"{file} does not hold eval results. Move it away.")
    return results


def write_results(graded: Graded, params: SamplingParams, folder: Path) -> None:
    """Results that the folder has for other benchmarks stay."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, samples in graded.items():
        lines = (json.dumps(asdict(sample), ensure_ascii=False) + "\n" for sample in samples)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    settings = {"temperature": params.temperature, "max_new_tokens": params.max_new_tokens}
    results = read_results(folder) | {name: summarize(samples) | settings for name, samples in graded.items()}
    (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
