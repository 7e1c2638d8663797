"""What each rank runs for test_four_ranks.py."""

import ctypes
import gc
import json
import os
import re
import signal
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import check_sharding
from benchmarks.shapes import TINY
from rlmath.errors import UserError
from rlmath.model.loading.source import resolve_model
from rlmath.model.policy import Policy, load_sharded_policy
from rlmath.model.recomputation import Kept
from rlmath.model.sharding import Sharding
from rlmath.parallel import saving
from rlmath.parallel.processes import join_processes
from rlmath.recipe.schema import ModelSpec
from rlmath.rollout.transcripts import Transcripts
from rlmath.run.export import export
from rlmath.train import train
from tests.helpers import CPU
from tests.parallel.ranks import observed_train

# A tiny model's save then has more files than there are ranks.
TINY_SHARD, LARGE_SHARD = 20_000, 24 * 2**20
EXPORTS = ["sparse", "sparse-saved", "dense-saved"]
# The second step still has tokens to sample.
STREAMED = ["rollout.max_lag=1", "rollout.max_batch=1", "rollout.samples=3", "out=streamed"]


@contextmanager
def tiny_runs():
    with patch.object(saving, "SHARD_BYTES", TINY_SHARD), patch("rlmath.train.recorder.write_report"):
        yield


@contextmanager
def as_on_gpus(rank):
    """The host reads each step late, and the processes have room for different activations."""
    kept = [Kept(2, 2), Kept(2, 1), Kept(1, 0), Kept(2, 2)][rank]
    with (
        patch("rlmath.rollout.engine.steps_ahead", return_value=1),
        patch("rlmath.model.decoder.activations_that_fit", return_value=kept),
    ):
        yield


def train_cases(recipe, cases, doomed):
    rank = int(os.environ["RANK"])
    with tiny_runs():
        for per_machine, overrides in cases:
            os.environ["LOCAL_WORLD_SIZE"] = str(per_machine)
            with as_on_gpus(rank):
                observed_train(recipe, overrides)
        # On two machines, of which one goes on sampling.
        os.environ["LOCAL_WORLD_SIZE"] = "2"
        for own in ([], STREAMED):
            fail_while_decoding(recipe, [*doomed, "checkpoint.every=9", *own], rank == 1)
    os.environ["LOCAL_WORLD_SIZE"] = "4"
    with join_processes():
        Path(f"memory-{rank}.json").write_text(json.dumps(dict(measure_memory(rank))))
    die_while_saving(recipe, doomed, victim=2, step=2)


def go_on_as_two(recipe, doomed):
    with join_processes():
        assert check_sharding.compare(TINY["kimi-linear-48b"], torch.bfloat16, prompts=1, new_tokens=2)
    die_while_saving(recipe, doomed, victim=0, step=3)


def fail_while_decoding(recipe, overrides, is_faulty):
    record, gather, save, copies = Transcripts.record, Sharding.gather, Policy.save, weakref.WeakSet()

    def watch_gather(self):
        copies.add(network := gather(self))
        return network

    def save_with_room(self, folder):
        gc.collect()
        assert not copies, "On a GPU, the engine would leave no room to gather a file's tensors."
        save(self, folder)

    def faulty(self, launch, output):
        if is_faulty and self.versions[launch.inputs.slots, launch.places].any():
            raise UserError("A fault.")
        return record(self, launch, output)

    message = r"^A fault\." if is_faulty else r"^Process 1 failed: A fault\."
    with (
        patch.object(Transcripts, "record", faulty),
        patch.object(Sharding, "gather", watch_gather),
        patch.object(Policy, "save", save_with_room),
        pytest.raises(UserError, match=message) as caught,
    ):
        train(recipe, overrides)
    assert caught.value.__notes__[0].startswith("Saved step 1.")


def die_while_saving(recipe, overrides, victim, step):
    save_file = saving.save_file

    def fatal(tensors, file, metadata):
        save_file(tensors, file, metadata)
        if os.environ["RANK"] == str(victim) and re.search(rf"step-{step}\..*/optimizer", str(file)):
            os.truncate(file, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    with tiny_runs(), patch.object(saving, "save_file", fatal):
        train(recipe, overrides)


def measure_memory(rank):
    """Yields each phase's peak, from a start before the model was loaded."""
    # M_MMAP_THRESHOLD: a tensor's memory then goes back to the system as soon as it is freed.
    ctypes.CDLL(None).mallopt(-3, 2**16)
    for name in ("sparse", "dense"):
        with peak_growth() as peak, patch.object(saving, "SHARD_BYTES", LARGE_SHARD):
            policy = load_sharded_policy(resolve_model(ModelSpec(path=name)), None, torch.float32, CPU)
            with saving.shared_folder(Path(f"{name}-saved")) as folder:
                policy.save(folder)
            torch.distributed.barrier()
            policy.restore(Path(f"{name}-saved"))
        yield name, peak[0]
        del policy
    for name in EXPORTS[rank : rank + 1]:
        with (
            peak_growth() as peak,
            patch("rlmath.model.loading.released.SHARD_BYTES", LARGE_SHARD),
            patch("rlmath.run.export.PROBE_PROBLEMS", 1),
            # Its cache of bf16 kernels would take as much as one of these shards.
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        ):
            export(name, Path(f"{name}-exported"))
        yield "export", peak[0]


def anonymous_bytes():
    """Mapped files are left out, but for the pages of them that have been written to."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def peak_growth():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    start, peak, done = anonymous_bytes(), [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            peak[0] = max(peak[0], anonymous_bytes() - start)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
