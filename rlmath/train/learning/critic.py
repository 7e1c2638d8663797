"""PPO's critic: it turns rewards into an advantage for each token, and learns from the same rollouts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn

from rlmath.algorithms.advantages import gae
from rlmath.algorithms.losses import value_loss
from rlmath.model.loading.source import reading
from rlmath.model.network import Network
from rlmath.model.sharding import Sharding
from rlmath.model.value import ValueNetwork
from rlmath.parallel.saving import save_shares
from rlmath.recipe.schema import Recipe
from rlmath.run.folder import Metrics
from rlmath.train.learning.batching import Batcher, Example, MicroBatch
from rlmath.train.learning.trainee import Trainee, schedule


class Critic:
    def __init__(
        self, policy: Network, recipe: Recipe, accelerator: Accelerator, sharding: Sharding | None
    ) -> None:
        self.recipe, self.spec, self.batcher = recipe, recipe.algorithm.critic, Batcher(policy, recipe)
        self.network = sharding.copy(ValueNetwork, "body") if sharding else ValueNetwork(policy)
        self.trainee = Trainee(self.network, recipe.optimizer, accelerator)

    def assign_advantages(self, examples: Sequence[Example]) -> Metrics:
        pairs = self.batcher.per_token(examples, self.network, self.network)
        if pairs:
            self._estimate(pairs)
        counted = [(example, v) for example, v in pairs if example.counts]
        mean, variance = _moments([example.advantages for example, _ in counted])
        if self.spec.whiten:
            for example in examples:
                example.advantages = (example.advantages - mean) / np.sqrt(variance + 1e-8)
        # Against the rewards themselves: returns contain the critic's own guesses, and would flatter it.
        _, unexplained = _moments([example.reward - v for example, v in counted])
        _, spread = _moments([np.full_like(v, example.reward) for example, v in counted])
        return {"critic/explained_variance": 1 - unexplained / spread if spread > 1e-12 else np.nan}

    def _estimate(self, pairs: list[tuple[Example, np.ndarray]]) -> None:
        values = nn.utils.rnn.pad_sequence([torch.from_numpy(v) for _, v in pairs], batch_first=True)
        rewards = torch.tensor([example.reward for example, _ in pairs]).nan_to_num()
        lengths = torch.tensor([len(v) for _, v in pairs])
        estimates = gae(values, rewards, lengths, self.spec.gamma, self.spec.gae_lambda).numpy()
        for (example, own_values), advantages in zip(pairs, estimates, strict=True):
            example.advantages = advantages[: len(own_values)]
            example.old_values, example.returns = own_values, own_values + example.advantages

    def update(self, examples: Sequence[Example], step: int) -> Metrics:
        recipe = self.recipe
        peak = self.spec.learning_rate or recipe.optimizer.learning_rate
        losses: list[Tensor] = []
        norms = []
        for minibatch in self.batcher.minibatches(examples, recipe.algorithm.epochs, step):
            pairs = self.batcher.weighted(minibatch, "token")
            self.trainee.accumulate([partial(self._loss, *pair, losses) for pair in pairs])
            norms.append(self.trainee.step(peak * schedule(recipe.optimizer, step, recipe.steps)))
        total = sum(gather_object([sum(loss.item() for loss in losses)]))
        return {"critic/loss": total / len(norms), "critic/grad_norm": fmean(norms)}

    def _loss(self, micro: MicroBatch, weights: Tensor, log: list[Tensor], model: nn.Module) -> Tensor:
        old_values, returns = micro.join(lambda e: e.old_values), micro.join(lambda e: e.returns)
        loss = (value_loss(model(micro.pack()), old_values, returns, self.spec.clip) * weights).sum()
        log.append(loss.detach())
        return loss

    def save(self, folder: Path) -> None:
        save_shares(self.trainee.shares, folder, "critic")
        self.trainee.save_optimizer(folder, "critic_optimizer")

    def restore(self, folder: Path) -> None:
        with reading("critic", str(folder)):
            tensors = self.trainee.read_tensors(folder, "critic")
            for name, share in self.trainee.shares.items():
                share.fill(tensors[name])
        self.trainee.restore_optimizer(folder, "critic_optimizer")


def _moments(arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    """The mean and variance of the entries, over all processes."""
    entries = np.concatenate([np.zeros(0), *arrays])
    count, total, squares = np.sum(gather_object([(len(entries), entries.sum(), entries @ entries)]), axis=0)
    mean = total / max(count, 1)
    return float(mean), max(0.0, float(squares / max(count, 1) - mean**2))
