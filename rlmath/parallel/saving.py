"""Saves that the processes share. Tensors are stored whole, so any number of processes can read them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from huggingface_hub import StateDictSplit, split_torch_state_dict_into_shards
from safetensors.torch import load_file, save_file

from rlmath.parallel.failures import failing_together
from rlmath.parallel.tensors import Share, is_first
from rlmath.storage.atomic import atomic_folder, explain_failed_write, sync

SHARD_BYTES = 5 * 10**9
# What `save_shares` takes of a GPU: a file's tensors, and the last of them again in padded pieces.
GATHERING_BYTES = 3 * SHARD_BYTES


@contextmanager
def shared_folder(path: Path) -> Iterator[Path]:
    """Yields one folder for all to fill. The first process gives it the name `path`, once it is whole."""
    with atomic_folder(path) if is_first() else explain_failed_write(path) as made:
        (name,) = gather_object([made.name] if made else [])
        yield path.with_name(name)


def save_shares(shares: Mapping[str, Share], folder: Path, stem: str) -> None:
    """The processes take turns to collect a file's tensors, and then write side by side.

    Every process calls it, and none returns before all the files are on disk.
    """
    state = PartialState()
    # NCCL allocates for its first gather, and cannot use what torch has cached.
    torch.cuda.empty_cache()
    shapes = {name: torch.empty(s.shape, dtype=s.rows.dtype, device="meta") for name, s in shares.items()}
    plan = split_torch_state_dict_into_shards(
        shapes, filename_pattern=f"{stem}{{suffix}}.safetensors", max_shard_size=SHARD_BYTES
    )
    files = list(plan.filename_to_tensors.items()) or [(f"{stem}.safetensors", [])]
    for first in range(0, len(files), state.num_processes):
        turns = files[first : first + state.num_processes]
        tensors = {
            name: tensor.contiguous()
            for rank, (_, names) in enumerate(turns)
            for name in names
            if (tensor := shares[name].gather_on(rank)) is not None
        }
        with failing_together():
            if state.process_index < len(turns):
                file = folder / turns[state.process_index][0]
                save_file(tensors, file, {"format": "pt"})
                sync(file)
        tensors.clear()
    if is_first():
        write_index(plan, folder, stem)


def write_index(plan: StateDictSplit, folder: Path, stem: str) -> None:
    """Says which file holds each tensor, if there are several."""
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def saved_files(folder: Path, stem: str) -> list[Path]:
    return [*folder.glob(f"{stem}.safetensors"), *sorted(folder.glob(f"{stem}-*-of-*.safetensors"))]


def saved_tensors(folder: Path, stem: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Mapped from their files, and not yet read."""
    for file in saved_files(folder, stem) or [folder / f"{stem}.safetensors"]:
        yield from load_file(file).items()
