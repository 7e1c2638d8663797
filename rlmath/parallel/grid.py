"""How the processes are arranged under FSDP2. Each row of the grid is a set of peers, on one machine."""

import functools
import math
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rlmath.parallel.peers import Peers
from rlmath.parallel.processes import LONGEST_WAIT


@dataclass(frozen=True)
class ProcessGrid:
    everyone: DeviceMesh
    peers: Peers
    """This process's row."""
    column: DeviceMesh
    """The processes that compute with the same experts as this one."""


def count_peers(per_machine: int, experts: int) -> int:
    """A whole machine, unless that would leave a process with no expert. A dense model has no use for any."""
    return max(count for count in range(1, max(1, experts) + 1) if per_machine % count == 0)


def processes_per_machine() -> int:
    """Every process calls it. Of machines that differ, it is a number that divides each one's."""
    counts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(counts, int(os.environ.get("LOCAL_WORLD_SIZE", len(counts))))
    return math.gcd(*counts)


def make_grid(device: torch.device, experts: int) -> ProcessGrid:
    """For a model with `experts` in a layer. Every process calls it."""
    return _grid(dist.group.WORLD, device.type, count_peers(processes_per_machine(), experts))


@functools.cache
def _grid(world: Any, device_type: str, width: int) -> ProcessGrid:
    """Kept, since each group holds connections and GPU memory until the program ends."""
    ranks = torch.arange(world.size()).view(-1, width)

    def own(groups: torch.Tensor, backend: str | None = None) -> Any:
        return dist.new_subgroups_by_enumeration(groups.tolist(), LONGEST_WAIT, backend)[0]

    on_host = None if "cpu:" in dist.get_backend_config() else "gloo"
    peers = Peers(world.rank() % width, width, own(ranks), own(ranks, on_host))
    # NCCL allocates at a group's first use, which must come before the rollout cache takes what is free.
    peers.sum_back(peers.gather(torch.zeros(256, 256, device=device_type)))
    return ProcessGrid(
        DeviceMesh.from_group(world, device_type), peers, DeviceMesh.from_group(own(ranks.T), device_type)
    )
