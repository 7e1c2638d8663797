"""The update: from rollouts and their advantages to optimizer steps."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlmath.algorithms.losses import LossInputs, grpo_loss, token_weights
from rlmath.config import OptimizerSpec, Recipe
from rlmath.kernels.logprobs import TokenScores
from rlmath.model.batch import Batch, input_length
from rlmath.model.copies import snapshot
from rlmath.model.network import Network, PaddedNetwork
from rlmath.model.source import reading
from rlmath.rollout.interface import Rollout
from rlmath.seeds import Stream
from rlmath.train.folder import Metrics
from rlmath.train.packing import split_by_tokens
from rlmath.train.statistics import UpdateStatistics

logger = logging.getLogger(__name__)

OPTIMIZER_FILE = "optimizer.safetensors"


@dataclass
class _Example:
    rollout: Rollout
    advantage: float
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None


def learning_rate(spec: OptimizerSpec, step: int, steps: int) -> float:
    """Steps count from 1."""
    if step <= spec.warmup_steps:
        return spec.learning_rate * step / spec.warmup_steps
    remaining = (steps - step + 1) / (steps - spec.warmup_steps)
    return spec.learning_rate * (remaining if spec.schedule == "linear" else 1)


class Learner:
    def __init__(self, network: Network, recipe: Recipe, accelerator: Accelerator) -> None:
        """The network's weights at this moment are the reference for the KL penalty."""
        self.network, self.recipe, self.accelerator = network, recipe, accelerator
        self.reference = snapshot(network) if recipe.algorithm.kl_coef else None
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        optimizer = torch.optim.AdamW(
            self.parameters.values(), weight_decay=recipe.optimizer.weight_decay, fused=True
        )
        self.model, self.optimizer = accelerator.prepare(network, optimizer)

    def update(self, rollouts: Sequence[Rollout], advantages: Sequence[float], step: int) -> Metrics:
        algorithm = self.recipe.algorithm
        examples = [_Example(*pair) for pair in zip(rollouts, advantages, strict=True)]
        # With a single update the old policy is the current one, and needs no pass of its own.
        if algorithm.epochs * algorithm.minibatches > 1:
            for example, logprobs in self._score(self.network, examples):
                example.old_logprobs = logprobs
        if self.reference is not None:
            for example, logprobs in self._score(self.reference, examples):
                example.reference_logprobs = logprobs

        rate = learning_rate(self.recipe.optimizer, step, self.recipe.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        statistics, norms = UpdateStatistics(), []
        shuffler = np.random.default_rng((self.recipe.seed, Stream.MINIBATCHES, step))
        for _ in range(algorithm.epochs):
            for chosen in np.array_split(shuffler.permutation(len(examples)), algorithm.minibatches):
                self._accumulate_gradients([examples[index] for index in sorted(chosen)], statistics)
                norms.append(self._apply_gradients(step))
        averages = statistics.averages(updates=len(norms))
        return averages | {"grad_norm": float(np.mean(norms)), "learning_rate": rate}

    def _micro_batches(self, examples: list[_Example]) -> list[list[_Example]]:
        lengths = [input_length(example.rollout) for example in examples]
        padded = isinstance(self.network, PaddedNetwork)
        splits = split_by_tokens(lengths, self.recipe.learner.micro_batch_tokens, padded)
        return [[examples[index] for index in split] for split in splits]

    def _forward(self, model: torch.nn.Module, examples: list[_Example]) -> TokenScores:
        batch = Batch.pack([example.rollout for example in examples], self.network.device)
        return model(batch, self.recipe.rollout.temperature)

    @torch.no_grad()
    def _score(self, network: Network, examples: list[_Example]) -> list[tuple[_Example, Tensor]]:
        scored: list[tuple[_Example, Tensor]] = []
        for micro in self._micro_batches(examples):
            lengths = [len(example.rollout.tokens) for example in micro]
            scored += zip(micro, self._forward(network, micro).logprobs.split(lengths), strict=True)
        return scored

    def _accumulate_gradients(self, examples: list[_Example], statistics: UpdateStatistics) -> None:
        algorithm, accelerator, device = self.recipe.algorithm, self.accelerator, self.network.device
        counts = torch.tensor([len(examples), sum(len(e.rollout.tokens) for e in examples)], device=device)
        sequences, tokens = accelerator.reduce(counts, "sum").tolist()
        micro_batches = self._micro_batches(examples)
        for micro in micro_batches:
            # Processes differ in how many micro-batches they have, so they meet only on the last.
            with nullcontext() if micro is micro_batches[-1] else accelerator.no_sync(self.model):
                scores = self._forward(self.model, micro)
                lengths = torch.tensor([len(example.rollout.tokens) for example in micro], device=device)
                inputs = _loss_inputs(micro, scores.logprobs, lengths)
                per_token = grpo_loss(
                    inputs,
                    algorithm.clip_low,
                    algorithm.clip_high,
                    algorithm.importance_cap,
                    algorithm.kl_coef,
                )
                weights = token_weights(lengths, algorithm.average, sequences, tokens)
                loss = (per_token.loss * weights.repeat_interleave(lengths)).sum()
                # The weights already span all processes, whose gradients DDP would then average.
                accelerator.backward(loss * accelerator.num_processes)
            statistics.add(inputs, loss, scores.entropy, per_token.clipped)

    def _apply_gradients(self, step: int) -> float:
        limit = self.recipe.optimizer.max_grad_norm
        norm = self.accelerator.clip_grad_norm_(self.parameters.values(), limit).item()
        if np.isfinite(norm):
            self.optimizer.step()
        else:
            logger.warning("Step %d: skipped an update whose gradient was not finite.", step)
        self.optimizer.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        state = self.optimizer.state
        tensors = {
            f"{name}/{key}": value for name, p in self.parameters.items() for key, value in state[p].items()
        }
        save_file(tensors, folder / OPTIMIZER_FILE)

    def restore(self, folder: Path) -> None:
        numbers = {name: number for number, name in enumerate(self.parameters)}
        saved = self.optimizer.state_dict()
        with reading("optimizer", str(folder)):
            for label, value in load_file(folder / OPTIMIZER_FILE).items():
                name, key = label.split("/")
                saved["state"].setdefault(numbers[name], {})[key] = value.clone()
        self.optimizer.load_state_dict(saved)


def _loss_inputs(examples: list[_Example], logprobs: Tensor, lengths: Tensor) -> LossInputs:
    old = [e.old_logprobs for e in examples if e.old_logprobs is not None]
    reference = [e.reference_logprobs for e in examples if e.reference_logprobs is not None]
    return LossInputs(
        logprobs=logprobs,
        old_logprobs=torch.cat(old) if old else logprobs.detach(),
        rollout_logprobs=logprobs.new_tensor(np.concatenate([e.rollout.logprobs for e in examples])),
        reference_logprobs=torch.cat(reference) if reference else None,
        advantages=logprobs.new_tensor([e.advantage for e in examples]).repeat_interleave(lengths),
    )
