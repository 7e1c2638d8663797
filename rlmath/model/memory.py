"""How much memory there is, and whether a model fits in it."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from rlmath.errors import UserError

GIB = 2**30
# An fp32 weight, its gradient and Adam's two moments.
TRAINED_BYTES = 16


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


def check_fits(frozen: int, trained: int, dtype: torch.dtype, device: torch.device) -> None:
    """Takes parameter counts. Activations are not counted, so passing promises nothing."""
    sampling_copy = 0 if dtype == torch.float32 else dtype.itemsize
    needed, free = frozen * dtype.itemsize + trained * (TRAINED_BYTES + sampling_copy), free_memory(device)
    if needed <= free:
        return
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    fix = "Use a device with more memory, or a smaller model."
    if trained > frozen and (frozen + trained) * dtype.itemsize < free:
        fix = "Train an adapter instead, with model.lora.rank=16."
    raise UserError(
        f"The model is too large: its {(frozen + trained) / 1e9:.1f}B parameters need {needed / GIB:.1f} GiB "
        f"before any activations, and the {place} has {free / GIB:.1f} GiB free. {fix}"
    )
