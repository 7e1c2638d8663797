"""What each rank runs for the tests here. One launch serves every case, since importing is slow."""

import atexit
import faulthandler
import gc
import json
import os
import re
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from rlmath.cli import app
from rlmath.errors import UserError
from rlmath.parallel.tensors import local
from rlmath.rollout.runner import Runner
from rlmath.train import train
from rlmath.train.learning.learner import Learner
from rlmath.train.learning.trainee import Trainee


def observed_train(recipe, overrides):
    """Also leaves, in the run folder, each trainee's first gradient and what this rank held and ran."""
    gradients, seen = {}, {"passes": [], "rows": {}, "starts": {}, "broadcast": [], "decodes": Counter()}
    decode = Runner.step
    accumulate, update, broadcast = Trainee.accumulate, Learner.update, dist._broadcast_coalesced

    def watch_broadcast(group, tensors, *settings):
        """DDP calls this with the weights that it sends from the first rank to the others."""
        seen["broadcast"].append(sum(tensor.numel() for tensor in tensors))
        broadcast(group, tensors, *settings)

    def watch_decode(self, *inputs, **settings):
        seen["decodes"][len(seen["passes"])] += 1
        return decode(self, *inputs, **settings)

    def watch_accumulate(self, jobs):
        seen["passes"].append(len(jobs))
        accumulate(self, jobs)
        for name, share in self.shares.items():
            gradients.setdefault(name, local(self.parameters[name].grad).clone())
            seen["starts"][name] = share.start if share.is_split else None

    def watch_update(self, examples, step):
        metrics = update(self, examples, step)
        trained, moments = self.trainee.parameters, self.trainee.optimizer.state
        everything = [*self.network.named_parameters(), *self.network.named_buffers()]
        parts = {
            "policy": trained,
            "optimizer": {name: moments[p]["exp_avg"] for name, p in trained.items() if p in moments},
            "critic": self.critic.trainee.parameters if self.critic else {},
            "reference": {name: self.reference.get_parameter(name) for name in trained if self.reference},
            "experts": {name: t for name, t in everything if re.search(r"\.experts\..*(proj|scale)$", name)},
        }
        seen["rows"] = {
            part: {name: len(local(t)) for name, t in each.items()} for part, each in parts.items()
        }
        return metrics

    with (
        patch.object(Trainee, "accumulate", watch_accumulate),
        patch.object(Learner, "update", watch_update),
        patch.object(Runner, "step", watch_decode),
        patch.object(dist, "_broadcast_coalesced", watch_broadcast),
    ):
        folder = train(recipe, overrides)
    rank = os.environ.get("RANK", "0")
    (folder / f"rank-{rank}.json").write_text(json.dumps(seen))
    save_file({name: grad.contiguous() for name, grad in gradients.items()}, folder / f"gradients-{rank}")
    return folder


def run_plan(plan, rank):
    """Returns what the test cannot read from the run folders."""
    launched_with, seen = os.environ["ACCELERATE_USE_FSDP"], {"errors": []}
    # First, so that it is the eval that connects the processes.
    app(plan["eval"], standalone_mode=False)
    seen["timeout"] = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    for shards, recipe, overrides in plan["train"]:
        os.environ["ACCELERATE_USE_FSDP"] = launched_with if shards else "false"
        overrides = [override.replace("RANK", rank) for override in overrides]
        # On GPUs, each process recomputes as many layers as its own memory demands.
        if rank == "1":
            overrides.append("learner.activation_checkpointing=false")
        try:
            with patch("rlmath.train.recorder.write_report"):
                observed_train(recipe, overrides)
        except UserError as error:
            seen["errors"].append(str(error))
    return seen


if __name__ == "__main__":
    # The launcher reports a crashed rank by its signal alone.
    faulthandler.enable()
    gc.freeze()
    rank, seen = os.environ["RANK"], {}

    # Exit handlers run in reverse order, so this one runs after rlmath's.
    @atexit.register
    def write_seen():
        Path(f"rank-{rank}.json").write_text(json.dumps(seen | {"still_connected": dist.is_initialized()}))

    seen |= run_plan(json.loads(Path(sys.argv[1]).read_text()), rank)
