"""Runs fla's KDA, forward and backward, on a pretended GPU, to see how it would launch its kernels.

fla reads the card and Triton's version as it is imported, so each pair gets a process of its own. All of
fla's own code runs, up to the launch. For the registers, spills and shared memory of each kernel, run

    python -m tests.kernels.cards --compile sm_89
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import subprocess
import tempfile
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner

from rlmath.kernels import backend, kda_chunk
from rlmath.kernels.packing import Packing
from rlmath.probes.scans import delta_scan

# The name, the compute capability and the bytes of shared memory that a block may use.
CARDS = {
    "sm_80": ("NVIDIA A100", (8, 0), 166912),
    "sm_86": ("NVIDIA RTX A6000", (8, 6), 101376),
    "sm_89": ("NVIDIA L40S", (8, 9), 101376),
    "sm_90": ("NVIDIA H200", (9, 0), 232448),
    "sm_100": ("NVIDIA B200", (10, 0), 232448),
    "sm_120": ("NVIDIA GeForce RTX 5090", (12, 0), 101376),
}
# fla picks its kernels by the numbers of chunks and of sequences.
BATCHES = [([70, 5], 4), ([3] * 260, 16), ([6400], 32)]


def pretend(card, version):
    name, (major, minor), shared = CARDS[card]
    properties = {"max_shared_mem": shared, "multiprocessor_count": 100}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_benchmarker=lambda: None,
        utils=SimpleNamespace(get_device_properties=lambda _: properties),
    )
    triton.runtime.driver.set_active(driver)
    triton.__version__ = version
    torch.cuda.get_device_name, torch.cuda.get_device_capability = lambda *_: name, lambda *_: (major, minor)
    torch.cuda.device_count = lambda: 1


def launches(card, version, observe=lambda kernel, args, kwargs: {}):
    """For each launch of a tunable kernel, its configuration and whether fla's tuner could have chosen it."""
    pretend(card, version)
    seen, tuned_run = [], Autotuner.run

    def run(tuner, *args, **kwargs):
        seen.append({"kernel": tuner.base_fn.__name__, "tuned": False})
        seen[-1] |= tuned_run(tuner, *args, **kwargs)
        tuner.nargs, config = dict(zip(tuner.arg_names, args, strict=False)), tuner.best_config
        seen[-1] |= {"config": config.all_kwargs(), "listed": config in tuner.prune_configs(kwargs)}

    def time_it(*_, **__):
        seen[-1]["tuned"] = True
        return [0]

    Autotuner.run, Autotuner._bench = run, time_it
    Autotuner.check_disk_cache = lambda _, key, configs, benchmark: benchmark()
    triton.JITFunction.run = lambda kernel, *args, **kwargs: observe(kernel, args, kwargs)
    backend.use_tensor_cores = lambda *_: True
    for lengths, heads in BATCHES:
        shape = (sum(lengths), heads, kda_chunk.KERNEL_DIM)
        q, k, v = (torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
        log_decay, beta = torch.empty(shape), torch.empty(shape[:2])
        for want_state in (True, False):
            output, _ = kda_chunk.kda_chunked(
                q, k, v, log_decay, beta, Packing(lengths, q.device), want_state
            )
        torch.autograd.grad(output, q, output)
    # The probes, like Transformers, have fla normalise q and k.
    output = delta_scan(q, k, v, log_decay, beta, Packing(lengths, q.device))
    torch.autograd.grad(output, q, output)
    return seen


def resources(kernel, args, kwargs, run=triton.JITFunction.run):
    compiled = run(kernel, *args, **kwargs | {"warmup": True})
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "spilled_bytes": stack, "shared_bytes": compiled.metadata.shared}


if __name__ == "__main__":
    # Most of the time that importing fla takes, so the processes share it.
    import torch._inductor.compile_fx
    import torch.distributed.tensor

    # In a fork, it would copy every page that the imports have filled.
    gc.disable()
    parser = argparse.ArgumentParser()
    parser.add_argument("cards", nargs="+", help="such as sm_90, or sm_90:3.6.0 for that Triton's lists")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    for pair in arguments.cards:
        card, _, version = pair.partition(":")
        job = (card, version or triton.__version__, *[resources] * arguments.compile)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            for line in dict.fromkeys(json.dumps({"card": pair} | row) for row in pool.apply(launches, job)):
                print(line, flush=True)
