"""How much memory there is, and whether a model fits in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from rlmath.errors import UserError
from rlmath.model.experts import FORMATS, UNPACKED
from rlmath.model.experts.format import ExpertFormat

GIB = 2**30
# Bytes for each trained parameter, in fp32.
WEIGHT, GRADIENT, ADAM = 4, 4, 8


@dataclass(frozen=True)
class Footprint:
    """What training keeps of each trainable parameter, beside the policy's own state."""

    reference: bool = False
    critic: bool = False
    shards: int | None = None
    """The number of processes, under FSDP2."""
    peers: int = 1
    """How many of them share out the routed experts."""

    def frozen(self, frozen: int, routed: int, dtype: torch.dtype, experts: ExpertFormat) -> float:
        """Bytes on one device. Takes parameter counts, and `routed` are frozen if any are."""
        held = routed / self.peers
        return frozen_bytes(frozen - routed + held, held, dtype, experts) if frozen else 0

    def sampling(self, dtype: torch.dtype, share_routed: float) -> float:
        """Bytes on one device, for each trainable parameter."""
        return self._state(WEIGHT + ADAM) + self.copy(dtype, share_routed)

    def copy(self, dtype: torch.dtype, share_routed: float) -> float:
        """The part of that which the sampler reads."""
        has_copy = self.shards is not None or dtype != torch.float32
        return dtype.itemsize * has_copy * (1 - share_routed + share_routed / self.peers)

    def updating(self, dtype: torch.dtype) -> float:
        keeps_copy = self.shards is None and dtype != torch.float32
        # The critic's gradient is gone before the policy's is made.
        return self._state(WEIGHT + ADAM) + GRADIENT / (self.shards or 1) + dtype.itemsize * keeps_copy

    def _state(self, trained: int) -> float:
        return (trained * (1 + self.critic) + WEIGHT * self.reference) / (self.shards or 1)


POLICY_ALONE = Footprint()


def prefer_growing_segments() -> None:
    """Micro-batches differ in size, which fragments torch's fixed segments."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        # Setting a variable would do nothing in a script that has touched the GPU already.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@contextmanager
def explain_out_of_memory(fix: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"The GPU ran out of memory. {fix}") from error


def frozen_bytes(frozen: float, routed: float, dtype: torch.dtype, experts: ExpertFormat) -> float:
    """Takes parameter counts. `routed` are those that `experts` may pack."""
    return frozen * dtype.itemsize - routed * (dtype.itemsize - experts.bytes_per_weight(dtype))


def check_fits(
    frozen: int,
    trained: int,
    dtype: torch.dtype,
    device: torch.device,
    footprint: Footprint,
    routed: int,
    experts: ExpertFormat,
) -> None:
    """Takes parameter counts, which include the `routed` ones. Activations are left out."""
    needed = footprint.frozen(frozen, routed, dtype, experts)
    needed += trained * max(
        footprint.sampling(dtype, 0 if frozen else routed / trained), footprint.updating(dtype)
    )
    free = free_memory(device)
    if needed <= free:
        return
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    fix = "Use a device with more memory, or a smaller model."
    whole = footprint.frozen(frozen + trained, routed, dtype, UNPACKED)
    if trained > frozen and whole < free:
        shard = "shard it over more processes" if footprint.shards else "shard it over GPUs with FSDP2"
        fix = f"Train an adapter instead, with model.lora.rank=16, or {shard}."
    elif free < whole:
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        smaller = [
            other.name
            for other in FORMATS.values()
            if other.bytes_per_weight(dtype) < experts.bytes_per_weight(dtype)
            and (capability is None or capability >= other.least_capability)
            and footprint.frozen(frozen + trained, routed, dtype, other) < free
        ]
        if name := next(iter(smaller), None):
            fix = f"Pack the experts: model.experts={name} under LoRA, or --experts {name} in an eval."
    raise UserError(
        f"The model is too large: its {(frozen + trained) / 1e9:.1f}B parameters need {needed / GIB:.1f} GiB "
        f"before any activations, and the {place} has {free / GIB:.1f} GiB free. {fix}"
    )
