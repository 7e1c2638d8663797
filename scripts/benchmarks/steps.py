"""Whole GRPO steps of `rlmath train`, with LoRA."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.setup import LORA, Row, Setup
from rlmath.model.memory import GIB
from rlmath.recipe.schema import LoraSpec, Recipe
from rlmath.rollout.interface import Group
from rlmath.run.folder import Metrics, RunFolder
from rlmath.train.collecting.draws import GroupMaker
from rlmath.train.launch import launch

PROMPTS, SAMPLES, TOKENS = 32, 8, 256


def even_tokens(completion_ids: list[list[int]], log_metric: Callable[..., None], **_: Any) -> list[float]:
    """Random weights never answer right, and would get no gradient from the verifier."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    log_metric("tensors_gib", torch.cuda.memory_allocated() / GIB)
    log_metric("device_gib", (total - free) / GIB)
    log_metric("host_gib", psutil.Process().memory_info().rss / GIB)
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def ours(setup: Setup) -> Iterator[Row]:
    """The first step, which compiles, is left out."""
    yield _summarize(_train(setup, PROMPTS, TOKENS, steps=3)[1:])


def memory_over_time(setup: Setup) -> Iterator[Row]:
    """After each step's sampling. Steps differ in their prompts, so a cache keyed by shape would grow."""
    for row in _train(setup, PROMPTS // 4, 64, steps=setup.size(20)):
        yield {key: row[key] for key in ("step", "tensors_gib", "device_gib", "host_gib")}


def many_long_rollouts(setup: Setup) -> Iterator[Row]:
    yield _summarize(_train(setup, PROMPTS, 4096, steps=1))


def longest_rollouts(setup: Setup) -> Iterator[Row]:
    """Two, since one alone has nothing to be compared with, and so no gradient."""
    yield _summarize(_train(setup, 1, 32768, steps=1, samples=2))


def _summarize(rows: list[dict[str, float]]) -> Row:
    mean = {key: fmean(row[key] for row in rows) for key in rows[-1] if key in rows[0]}
    return {
        "rollouts_s": mean["time/sample"],
        "update_s": mean["time/update"],
        "step_s": mean["time/sample"] + mean["time/score"] + mean["time/update"],
        "mean_tokens": mean["length/mean"],
        "longest": mean["length/max"],
        "logprob_gap": mean["logprob_gap/mean"],
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
    }


def problems(setup: Setup, mean_tokens: int = 100) -> list[str]:
    """The tokenizer reads a byte as a token."""
    random, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz")
    return ["".join(random.choice(letters, n + mean_tokens - 100)) for n in setup.prompt_lengths(PROMPTS)]


def _train(setup: Setup, prompts: int, tokens: int, steps: int, samples: int = SAMPLES) -> list[Metrics]:
    rollout = {"prompts": setup.size(prompts), "samples": samples, "max_new_tokens": setup.size(tokens)}
    return run_loop(setup, rollout, steps)


class Enough(Exception):
    """Ends a run once it has been measured."""


def run_loop(
    setup: Setup,
    rollout: dict[str, int],
    steps: int,
    make_group: GroupMaker = Group,
    prompt_tokens: int = 100,
    lora: LoraSpec | None = LORA,
    micro_batch_tokens: int = 32768,
    evaluates: bool = False,
) -> list[Metrics]:
    """What `rlmath train` runs. Returns the metrics from step 1 on."""
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "problems.json"), Path(scratch, "run")
        data.write_text(json.dumps([{"problem": p, "answer": "0"} for p in problems(setup, prompt_tokens)]))
        settings = {
            "out": out,
            "steps": steps,
            "model": {"config": setup.config, "lora": lora, "experts": setup.experts},
            "data": {"train": str(data), "instruction": ""},
            "rollout": {"samples": SAMPLES} | rollout,
            "learner": {"micro_batch_tokens": micro_batch_tokens},
            "rewards": f"{__name__}:even_tokens",
        }
        if evaluates:
            Path(scratch, "eval.json").write_text(json.dumps([{"problem": "What is 1 + 1?", "answer": "2"}]))
            settings["eval"] = {"benchmarks": str(Path(scratch, "eval.json")), "max_new_tokens": 2}
        with suppress(Enough):
            launch(Recipe.model_validate(settings), make_group)
        return RunFolder(out).read_metrics()[1:]
