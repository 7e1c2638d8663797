"""A module with its optimizer: the policy, or the critic."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn

from rlmath.errors import UserError
from rlmath.model.batch import Batch, Demonstration
from rlmath.model.loading.source import reading
from rlmath.model.memory import ADAM
from rlmath.model.sharding import shares_in
from rlmath.parallel.saving import save_shares, saved_tensors
from rlmath.parallel.tensors import Share, is_sharded, local
from rlmath.recipe.schema import OptimizerSpec
from rlmath.train.learning.gradients import ShardedGradients

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 5
_STOCK = re.compile(r"\bstock\.")
Job = Callable[[nn.Module], Tensor]
"""Runs the module on one micro-batch, and returns its share of a loss that spans all processes."""


def fillers(module: nn.Module, passes: int, at_least: int = 0) -> list[Batch]:
    """Batches to run beside `passes` real ones. A sharded pass takes all processes, so each needs as many."""
    needed = max(at_least, *gather_object([passes])) if is_sharded(module) else at_least
    filler = Demonstration([0, 0], [0, 0])
    return [Batch.pack([filler], next(module.parameters()).device) for _ in range(needed - passes)]


def _no_loss(batch: Batch, model: nn.Module) -> Tensor:
    output = model(batch)
    return 0 * (output if isinstance(output, Tensor) else output.logprobs).sum()


def schedule(spec: OptimizerSpec, step: int, steps: int) -> float:
    """The share of the peak learning rate. Steps count from 1."""
    if step <= spec.warmup_steps:
        return step / spec.warmup_steps
    left = (steps - step + 1) / (steps - spec.warmup_steps)
    return {"constant": 1.0, "linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2}[spec.schedule]


class Trainee:
    def __init__(self, module: nn.Module, spec: OptimizerSpec, accelerator: Accelerator) -> None:
        self.module, self.spec, self.accelerator = module, spec, accelerator
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.sharded = ShardedGradients(module) if is_sharded(module) else None
        # A fused step takes only tensors that are split in one way.
        by_mesh: dict[object, list[Tensor]] = {}
        for parameter in self.parameters.values():
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        groups = [{"params": group} for group in by_mesh.values()]
        self.optimizer = torch.optim.AdamW(
            groups, betas=spec.betas, weight_decay=spec.weight_decay, fused=True
        )
        # Each process has loaded the frozen weights itself, and no buffer changes.
        frozen = [name for name, p in module.named_parameters() if not p.requires_grad]
        frozen += [name for name, _ in module.named_buffers()]
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, frozen)
        self.model = module if self.sharded else accelerator.prepare(module)
        self._skipped = self.steps_taken = 0
        self._losses: list[Tensor] = []

    @property
    def shares(self) -> dict[str, Share]:
        return shares_in(self.module, self.parameters.items())

    @property
    def unallocated_bytes(self) -> int:
        """Adam makes its moments in its first step."""
        return 0 if self.optimizer.state else ADAM * sum(local(p).numel() for p in self.parameters.values())

    def accumulate(self, jobs: Sequence[Job]) -> None:
        """A process with no jobs still takes part, with a gradient of zero."""
        jobs = [*jobs, *(partial(_no_loss, batch) for batch in fillers(self.model, len(jobs), at_least=1))]
        for job in jobs:
            # Under DDP, processes meet only on their last job. FSDP would hold whole gradients until then.
            meets = job is jobs[-1] or is_sharded(self.model)
            with nullcontext() if meets else self.accelerator.no_sync(self.model):
                loss = job(self.model)
                # Both average over processes what should be summed.
                self.accelerator.backward(loss * self.accelerator.num_processes)
            self._losses.append(loss.detach())
        if self.sharded:
            self.sharded.average()

    def discard(self) -> None:
        """Forgets what has been accumulated."""
        self.optimizer.zero_grad()
        self._losses.clear()

    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping, which is the same on every process."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        if self.sharded:
            norm = self.sharded.clip(self.spec.max_grad_norm).item()
        else:
            norm = nn.utils.clip_grad_norm_(self.parameters.values(), self.spec.max_grad_norm).item()
        loss = self.accelerator.reduce(torch.stack(self._losses).sum().float(), "sum").item()
        self._skipped = 0 if math.isfinite(norm) and math.isfinite(loss) else self._skipped + 1
        if self._skipped == MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"The loss or its gradient was not finite in {self._skipped} updates in a row. "
                "Check the scale of the rewards, any custom loss, and the learning rate."
            )
        if self._skipped:
            logger.warning("Skipped an update whose loss or gradient was not finite.")
        else:
            self.optimizer.step()
            self.steps_taken += 1
        self.discard()
        return norm

    def save_optimizer(self, folder: Path, stem: str) -> None:
        """Every process calls it."""
        shares = {
            f"{name}/{key}": Share.of(value) if key == "step" else share.alike(value)
            for name, share in self.shares.items()
            for key, value in self.optimizer.state.get(self.parameters[name], {}).items()
        }
        save_shares(shares, folder, stem)

    def read_tensors(self, folder: Path, stem: str) -> dict[str, Tensor]:
        """Format 1 ran every family but one through Transformers, with `stock.` in its parameters' names."""
        is_padded = any(_STOCK.search(name) for name in self.parameters)
        return {name if is_padded else _STOCK.sub("", name): t for name, t in saved_tensors(folder, stem)}

    def restore_optimizer(self, folder: Path, stem: str) -> None:
        in_order = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        numbers, saved = {p: number for number, p in enumerate(in_order)}, self.optimizer.state_dict()
        shares = self.shares
        with reading("optimizer", str(folder)):
            for label, value in self.read_tensors(folder, stem).items():
                name, key = label.split("/")
                parameter = self.parameters[name]
                state = value.clone() if key == "step" else torch.empty_like(parameter.detach())
                if key != "step":
                    shares[name].alike(state).fill(value)
                saved["state"].setdefault(numbers[parameter], {})[key] = state
        self.optimizer.load_state_dict(saved)
