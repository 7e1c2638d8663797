"""A step's numbers, over all processes. `docs/runs.md` defines each."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, pstdev

import torch
from accelerate.utils import gather_object
from torch import Tensor

from rlmath.algorithms.losses import LossInputs, kl_estimate
from rlmath.rollout.interface import Rollout
from rlmath.scoring import Scores
from rlmath.train.folder import Metrics


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    metrics[f"time/{phase}"] = time.perf_counter() - start


def rollout_metrics(rollouts: Sequence[Rollout], seconds: float) -> Metrics:
    ends = gather_object([(len(rollout.tokens), rollout.stop_reason) for rollout in rollouts])
    lengths = [length for length, _ in ends]
    return {
        "length/mean": fmean(lengths),
        "length/max": max(lengths),
        "length/truncated": fmean(reason == "length" for _, reason in ends),
        "tokens_per_second": sum(lengths) / seconds,
    }


def reward_metrics(scores: Scores, group_size: int) -> Metrics:
    totals: list[float | None] = []
    logged: dict[str, list[float]] = defaultdict(list)
    for part in gather_object([scores]):
        totals += part.total
        for name, values in part.by_name.items():
            logged[f"reward/{name}"] += [value for value in values if value is not None]
        for name, value in part.metrics.items():
            logged[name].append(value)
    scored = [total for total in totals if total is not None]
    groups = [set(totals[start : start + group_size]) - {None} for start in range(0, len(totals), group_size)]
    return {name: fmean(values) for name, values in logged.items() if values} | {
        "reward/mean": fmean(scored) if scored else torch.nan,
        "reward/std": pstdev(scored) if scored else torch.nan,
        "uniform_groups": fmean(len(group) < 2 for group in groups),
    }


class UpdateStatistics:
    def __init__(self) -> None:
        self._micro_batches: list[dict[str, Tensor]] = []
        self._tokens = 0

    @torch.no_grad()
    def add(self, inputs: LossInputs, loss: Tensor, entropy: Tensor, clipped: Tensor) -> None:
        gap = (inputs.old_logprobs - inputs.rollout_logprobs).abs()
        sums = {
            "entropy": entropy.sum(),
            "clip_fraction": clipped.sum(),
            "kl/rollout": kl_estimate(inputs.rollout_logprobs, inputs.logprobs).sum(),
            "logprob_gap/mean": gap.sum(),
        }
        if inputs.reference_logprobs is not None:
            sums["kl/reference"] = kl_estimate(inputs.logprobs, inputs.reference_logprobs).sum()
        self._micro_batches.append(sums | {"loss": loss.detach(), "logprob_gap/max": gap.max()})
        self._tokens += len(gap)

    def averages(self, updates: int) -> Metrics:
        rows = gather_object(
            [{name: value.item() for name, value in row.items()} for row in self._micro_batches]
        )
        tokens = sum(gather_object([self._tokens]))
        return {name: sum(row[name] for row in rows) / tokens for name in rows[0]} | {
            "loss": sum(row["loss"] for row in rows) / updates,
            "logprob_gap/max": max(row["logprob_gap/max"] for row in rows),
        }
