"""The update: from a step's examples to optimizer steps."""

import dataclasses
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn

from rlmath.algorithms.control import Caution
from rlmath.algorithms.losses import LossInputs, with_corrections
from rlmath.model.batch import Batch, Demonstration, input_length
from rlmath.model.copies import snapshot
from rlmath.model.decoder import Decoder
from rlmath.model.loading.source import reading
from rlmath.model.network import Network
from rlmath.model.recomputation import PASSES_THAT_REPAY_PARKING, ample_room, shards_of, update_bytes
from rlmath.model.sharding import Sharding
from rlmath.recipe.schema import Recipe
from rlmath.recipe.seeds import Stream
from rlmath.rollout.interface import Reserve, Rollout
from rlmath.run.folder import Metrics
from rlmath.train.learning.batching import Batcher, Example, MicroBatch, split_by_tokens
from rlmath.train.learning.critic import Critic
from rlmath.train.learning.objective import Objective
from rlmath.train.learning.trainee import Job, Trainee, fillers, schedule
from rlmath.train.statistics import UpdateStatistics, gap_metrics


class Learner:
    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        objective: Objective,
        ptx_data: Sequence[Demonstration],
        accelerator: Accelerator,
        sharding: Sharding | None = None,
    ) -> None:
        """The network's weights at this moment are the KL reference, and the critic's start."""
        self.network, self.recipe, self.algorithm = network, recipe, recipe.algorithm
        self.objective, self.ptx_data, self.accelerator = objective, ptx_data, accelerator
        self.batcher, self.caution = Batcher(network, recipe), Caution()
        self.is_lagged = recipe.rollout.max_lag > 0
        self.reference: Network | None = None
        if self.algorithm.kl_coef:
            self.reference = sharding.copy(snapshot) if sharding else snapshot(network)
        self.critic = Critic(network, recipe, accelerator, sharding) if objective.advantage is None else None
        self.trainee = Trainee(network, recipe.optimizer, accelerator)

    def update(self, examples: Sequence[Example], step: int) -> Metrics:
        metrics: Metrics = {}
        self._mark_idle(examples)
        if self.critic is not None:
            metrics |= self.critic.assign_advantages(examples) | self.critic.update(examples, step)
        metrics |= self._update_policy(examples, step)
        if self.algorithm.entropy_floor is not None:
            metrics["kl/coefficient"] = self.caution.kl_coef(self.algorithm.kl_coef)
            self.caution = self.caution.after(metrics["entropy"], self.algorithm.entropy_floor)
        return metrics

    def check_sampler(self, fresh: Sequence[Rollout]) -> Metrics:
        """Takes rollouts of the current weights alone, on which the sampler and the learner should agree."""
        examples = [Example(rollout, 0, np.zeros(0), 0) for rollout in fresh]
        return gap_metrics([ours - e.rollout.logprobs for e, ours in self._logprobs(self.network, examples)])

    def reserve(self) -> Reserve:
        """What an update needs of the GPU, beside all that is there now."""
        if not isinstance(self.network, Decoder):
            return Reserve(0, 0)  # generate() holds nothing between steps.
        trainees = [self.trainee, *([self.critic.trainee] if self.critic else [])]
        tokens, lasting = self.recipe.most_tokens_a_pass, sum(each.unallocated_bytes for each in trainees)
        needs = update_bytes(self.network, tokens, shards_of(self.network))
        return Reserve(
            lasting, needs.room, ample_room(self.network, needs), PASSES_THAT_REPAY_PARKING * tokens
        )

    def _mark_idle(self, examples: Sequence[Example]) -> None:
        algorithm = self.algorithm
        learns_from_all = algorithm.kl_coef or algorithm.entropy_coef or self.critic
        # The two controls read statistics that skipping would bias.
        measures_all = algorithm.target_kl or algorithm.entropy_floor
        skips_zeros = self.objective.needs_advantage and not (learns_from_all or measures_all)
        idle = [not e.counts or (skips_zeros and not e.advantages.any()) for e in examples]
        # A step that can teach nothing runs whole, so that it still has its metrics.
        teaches = not all(gather_object(idle))
        for example, is_idle in zip(examples, idle, strict=True):
            example.is_idle = is_idle and teaches

    def _update_policy(self, examples: Sequence[Example], step: int) -> Metrics:
        algorithm = self.algorithm
        statistics = UpdateStatistics(algorithm.importance_cap, self.is_lagged)
        epochs = self.caution.epochs(algorithm.epochs)
        waits_for_critic = self.critic is not None and step <= algorithm.critic.warmup_steps
        # With a single update the old policy is the current one, and needs no pass of its own.
        if epochs * algorithm.minibatches > 1 and not waits_for_critic:
            for example, logprobs in self._logprobs(self.network, examples):
                example.old_logprobs = logprobs
        if self.reference is not None:
            for example, logprobs in self._logprobs(self.reference, examples):
                example.reference_logprobs = logprobs

        rate = self.recipe.optimizer.learning_rate * schedule(self.recipe.optimizer, step, self.recipe.steps)
        norms: list[float] = []
        steps_before = self.trainee.steps_taken
        if waits_for_critic:
            with torch.no_grad():
                jobs = self._policy_jobs(examples, statistics)
                for batch in fillers(self.network, len(jobs)):
                    self.network(batch)
                for job in jobs:
                    job(self.network)
        else:
            for minibatch in self.batcher.minibatches(examples, epochs, step):
                ptx_jobs = self._ptx_jobs(step, len(norms), statistics)
                self.trainee.accumulate(ptx_jobs + self._policy_jobs(minibatch, statistics))
                if algorithm.target_kl is not None and statistics.latest_drift() > algorithm.target_kl:
                    self.trainee.discard()
                    break
                norms.append(self.trainee.step(rate))
        grad_norm, updates = fmean(norms) if norms else 0.0, self.trainee.steps_taken - steps_before
        return statistics.averages() | {"grad_norm": grad_norm, "learning_rate": rate, "updates": updates}

    def _logprobs(self, network: Network, examples: Sequence[Example]) -> list[tuple[Example, np.ndarray]]:
        temperature = self.recipe.rollout.temperature
        return self.batcher.per_token(examples, network, lambda batch: network(batch, temperature).logprobs)

    def _policy_jobs(self, minibatch: Sequence[Example], statistics: UpdateStatistics) -> list[Job]:
        statistics.start_minibatch()
        pairs = self.batcher.weighted(minibatch, self.algorithm.average)
        return [partial(self._policy_loss, *pair, statistics) for pair in pairs]

    def _policy_loss(
        self, micro: MicroBatch, weights: Tensor, statistics: UpdateStatistics, model: nn.Module
    ) -> Tensor:
        scores = model(micro.pack(), self.recipe.rollout.temperature)
        has_old = micro.examples[0].old_logprobs is not None
        inputs = LossInputs(
            logprobs=scores.logprobs,
            old_logprobs=micro.join(lambda e: e.old_logprobs) if has_old else scores.logprobs.detach(),
            rollout_logprobs=micro.join(lambda e: e.rollout.logprobs),
            reference_logprobs=micro.join(lambda e: e.reference_logprobs) if self.reference else None,
            advantages=micro.join(lambda e: e.advantages),
            lengths=micro.lengths,
            entropy=scores.entropy,
        )
        per_token, clipped = self.objective.loss(inputs)
        corrected = with_corrections(
            per_token,
            inputs,
            self.algorithm.importance_cap,
            self.caution.kl_coef(self.algorithm.kl_coef),
            entropy_coef=self.algorithm.entropy_coef,
            is_lagged=self.is_lagged,
        )
        loss = (corrected * weights).sum()
        statistics.add(inputs, loss, scores.entropy, clipped)
        return loss

    def _ptx_jobs(self, step: int, update: int, statistics: UpdateStatistics) -> list[Job]:
        """The supervised loss that runs beside RL: the mean over the tokens of a few demonstrations."""
        if not self.ptx_data:
            return []
        chooser = np.random.default_rng((self.recipe.seed, Stream.PTX, step, update))
        chosen = [
            self.ptx_data[i] for i in chooser.integers(len(self.ptx_data), size=self.algorithm.ptx_batch)
        ]
        tokens = sum(len(demonstration.tokens) for demonstration in chosen)
        mine = chosen[self.accelerator.process_index :: self.accelerator.num_processes]

        def loss(indices: list[int], model: nn.Module) -> Tensor:
            batch = Batch.pack([mine[index] for index in indices], self.network.device)
            share = -model(batch).logprobs.sum() / tokens
            statistics.add_ptx(share)
            return self.algorithm.ptx_coef * share

        budget = self.recipe.learner.micro_batch_tokens
        splits = split_by_tokens([input_length(each) for each in mine], budget, self.batcher.pads)
        return [partial(loss, indices) for indices in splits]

    def save(self, folder: Path) -> None:
        """Every process calls it."""
        self.trainee.save_optimizer(folder, "optimizer")
        if self.accelerator.is_main_process:
            (folder / "control.json").write_text(json.dumps(dataclasses.asdict(self.caution)))
        if self.critic is not None:
            self.critic.save(folder)

    def restore(self, folder: Path) -> None:
        self.trainee.restore_optimizer(folder, "optimizer")
        with reading("controller", str(folder)):
            self.caution = Caution(**json.loads((folder / "control.json").read_text()))
        if self.critic is not None:
            self.critic.restore(folder)
