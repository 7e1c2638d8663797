"""The first half of a step: choose problems, sample answers, score them, and compare them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from transformers import PreTrainedTokenizerBase

from rlmath.algorithms.advantages import group_normalized
from rlmath.config import Recipe
from rlmath.errors import UserError
from rlmath.evaluation.tasks import Task
from rlmath.model.chat import decode
from rlmath.rollout.interface import Request, Rollout, Sampler, SamplingParams
from rlmath.scoring import Scorer, Scores
from rlmath.seeds import Stream
from rlmath.train.folder import Metrics
from rlmath.train.statistics import reward_metrics, rollout_metrics, timed


@dataclass(frozen=True)
class Experience:
    """This process's share of a step, with the metrics of the whole."""

    rollouts: list[Rollout]
    advantages: list[float]
    metrics: Metrics
    records: list[dict[str, Any]]
    """Each rollout as text, with its rewards, for people to read."""


def task_indices(tasks: int, per_step: int, step: int, seed: int) -> list[int]:
    """Each epoch is a new shuffle. The order depends on the step alone, so it resumes by itself."""
    places = range((step - 1) * per_step, step * per_step)
    epochs = {place // tasks for place in places}
    orders = {e: np.random.default_rng((seed, Stream.DATA_ORDER, e)).permutation(tasks) for e in epochs}
    return [int(orders[place // tasks][place % tasks]) for place in places]


class Collector:
    def __init__(
        self,
        recipe: Recipe,
        tasks: Sequence[Task],
        sampler: Sampler,
        scorer: Scorer,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self.recipe, self.tasks, self.tokenizer = recipe, tasks, tokenizer
        self.sampler, self.scorer = sampler, scorer
        # A reward sees the same columns at every step, whichever sources its problems come from.
        self.column_names = list(dict.fromkeys(name for task in tasks for name in task.problem.columns))

    def collect(self, step: int) -> Experience:
        spec, seed, state = self.recipe.rollout, self.recipe.seed, PartialState()
        places = list(enumerate(task_indices(len(self.tasks), spec.prompts, step, seed)))
        places = places[state.process_index :: state.num_processes]
        requests = [
            Request(self.tasks[index].tokens, spec.samples, (seed, Stream.ROLLOUT, step, place))
            for place, index in places
        ]
        params = SamplingParams(spec.max_new_tokens, spec.temperature, spec.top_k, spec.top_p)

        times: Metrics = {}
        with timed(times, "sample"):
            rollouts = [rollout for group in self.sampler.sample(requests, params) for rollout in group]
        if not all(np.isfinite(rollout.logprobs).all() for rollout in rollouts):
            raise UserError(
                f"The policy diverged: its log-probs at step {step} are not finite. "
                "Start again with a lower learning rate."
            )
        with timed(times, "score"):
            tasks = [self.tasks[index] for _, index in places for _ in range(spec.samples)]
            texts = decode(self.tokenizer, [rollout.tokens for rollout in rollouts])
            scores = self._score(tasks, rollouts, texts, step)
        rewards = torch.tensor([torch.nan if r is None else r for r in scores.total], dtype=torch.float64)
        advantages = group_normalized(rewards.view(-1, spec.samples)).flatten().tolist()
        metrics = reward_metrics(scores, spec.samples) | rollout_metrics(rollouts, times["time/sample"])
        return Experience(rollouts, advantages, metrics | times, _records(tasks, texts, scores))

    def _score(self, tasks: list[Task], rollouts: list[Rollout], texts: list[str], step: int) -> Scores:
        problems = [task.problem for task in tasks]
        is_chat = not isinstance(tasks[0].prompt, str)
        columns = {name: [problem.columns.get(name) for problem in problems] for name in self.column_names}
        columns["problem"] = [problem.text for problem in problems]
        columns["answer"] = columns["solution"] = [problem.answer for problem in problems]
        columns["worked_solution"] = [problem.worked_solution for problem in problems]
        return self.scorer(
            prompts=[task.prompt for task in tasks],
            completions=[[{"role": "assistant", "content": text}] if is_chat else text for text in texts],
            completion_ids=[rollout.tokens for rollout in rollouts],
            columns=columns,
            # As in TRL, the number of steps that are complete.
            step=step - 1,
            max_steps=self.recipe.steps,
        )


def _records(tasks: list[Task], texts: list[str], scores: Scores) -> list[dict[str, Any]]:
    return [
        {
            "question": task.problem.text,
            "gold": task.problem.answer,
            "response": text,
            "rewards": {name: values[index] for name, values in scores.by_name.items()},
            "extras": {name: values[index] for name, values in scores.extras.items()},
        }
        for index, (task, text) in enumerate(zip(tasks, texts, strict=True))
    ]
