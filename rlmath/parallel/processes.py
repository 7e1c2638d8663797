"""The processes of a run, as `accelerate launch` set them up."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from weakref import WeakSet

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env, patch_environment

from rlmath.errors import UserError

# The others wait while one process finishes its longest rollouts, or writes a large checkpoint.
LONGEST_WAIT = timedelta(hours=2)
_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed is not supported. Launch with DDP or FSDP2.",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM is not supported. Launch with DDP or FSDP2.",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config is not supported. Launch with DDP or FSDP2.",
    "FSDP_OFFLOAD_PARAMS": "Offloading is not supported. Set fsdp_offload_params: false.",
    "FSDP_ACTIVATION_CHECKPOINTING": (
        "Set learner.activation_checkpointing=true in the recipe, not fsdp_activation_checkpointing."
    ),
}
_OWN_GROUPS: WeakSet[dist.ProcessGroup | None] = WeakSet()


def wants_sharding() -> bool:
    """Whether the launch asks for FSDP2. Refuses the launch settings that training would ignore."""
    shards = parse_flag_from_env("ACCELERATE_USE_FSDP")
    for flag, message in _UNSUPPORTED.items():
        if parse_flag_from_env(flag):
            raise UserError(message)
    if shards and os.environ.get("FSDP_VERSION") != "2":
        raise UserError(
            "Only FSDP2 is supported. Set fsdp_version: 2, as recipes/accelerate/fsdp2.yaml does."
        )
    if shards and not parse_flag_from_env("FSDP_RESHARD_AFTER_FORWARD", default=True):
        raise UserError("Layers are always resharded. Set fsdp_reshard_after_forward: true.")
    return shards


@contextmanager
def join_processes() -> Iterator[PartialState]:
    """Connects this process to the others, unless an earlier call or the caller already has.

    A process group that is made here lasts until the program exits, since PyTorch does not support making a
    second after the first is destroyed. After an error it is not destroyed at all: that could wait for
    processes that are waiting for this one, and the launcher stops them only once this one has exited.
    """
    atexit.unregister(_destroy_own_group)
    found = dist.group.WORLD
    # NCCL would register the tensors that it sends in a CUDA graph, which faults in expandable segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    # We call `fully_shard` ourselves. Accelerate's wrapping turns into DDP on a CPU and cannot share a frozen
    # base between policy and critic, and under this flag Transformers leaves most processes' weights empty.
    with patch_environment(ACCELERATE_USE_FSDP="false"):
        on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.cuda.is_available()
        try:
            yield PartialState(cpu=on_cpu, timeout=LONGEST_WAIT)
        finally:
            if dist.group.WORLD is not found:
                _OWN_GROUPS.add(dist.group.WORLD)
    atexit.register(_destroy_own_group)


def _destroy_own_group() -> None:
    if dist.group.WORLD in _OWN_GROUPS:
        dist.destroy_process_group()


def check_processes_agree(value: object, what: str, fix: str) -> None:
    """Every process calls it, and all raise if one has another value than the first."""
    values = gather_object([value])
    for rank, other in enumerate(values):
        if other != values[0]:
            raise UserError(f"Processes 0 and {rank} have different {what} ({values[0]} and {other}). {fix}")


def check_same_weights(fingerprint: str) -> None:
    """Each process loads the model itself, and nothing else would notice that they differ."""
    fix = "Give every machine the same copy of the model, and for random weights the same kind of GPU."
    check_processes_agree(fingerprint, "base weights", fix)
