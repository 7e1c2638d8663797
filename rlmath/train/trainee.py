"""A module with its optimizer: the policy, or the critic."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlmath.config import OptimizerSpec
from rlmath.errors import UserError
from rlmath.model.source import reading

logger = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 5
Job = Callable[[nn.Module], Tensor]
"""Runs the module on one micro-batch, and returns its share of a loss that spans all processes."""


def schedule(spec: OptimizerSpec, step: int, steps: int) -> float:
    """The share of the peak learning rate. Steps count from 1."""
    if step <= spec.warmup_steps:
        return step / spec.warmup_steps
    return (steps - step + 1) / (steps - spec.warmup_steps) if spec.schedule == "linear" else 1.0


class Trainee:
    def __init__(self, module: nn.Module, spec: OptimizerSpec, accelerator: Accelerator) -> None:
        self.spec, self.accelerator = spec, accelerator
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=spec.weight_decay, fused=True)
        self.model, self.optimizer = accelerator.prepare(module, optimizer)
        self._skipped = 0

    def accumulate(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            # Processes differ in how many micro-batches they have, so they meet only on the last.
            with nullcontext() if job is jobs[-1] else self.accelerator.no_sync(self.model):
                # DDP averages over processes what should be summed.
                self.accelerator.backward(job(self.model) * self.accelerator.num_processes)

    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping, which is the same on every process."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        norm = self.accelerator.clip_grad_norm_(self.parameters.values(), self.spec.max_grad_norm).item()
        self._skipped = 0 if math.isfinite(norm) else self._skipped + 1
        if self._skipped == MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"The gradient was not finite in {self._skipped} updates in a row. "
                "Check the scale of the rewards, any custom loss, and the learning rate."
            )
        if self._skipped:
            logger.warning("Skipped an update whose gradient was not finite.")
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def save_optimizer(self, file: Path) -> None:
        states = {name: self.optimizer.state.get(p, {}) for name, p in self.parameters.items()}
        save_file({f"{name}/{key}": v for name, state in states.items() for key, v in state.items()}, file)

    def restore_optimizer(self, file: Path) -> None:
        numbers = {name: number for number, name in enumerate(self.parameters)}
        saved = self.optimizer.state_dict()
        with reading("optimizer", str(file.parent)):
            for label, value in load_file(file).items():
                name, key = label.split("/")
                saved["state"].setdefault(numbers[name], {})[key] = value.clone()
        self.optimizer.load_state_dict(saved)
