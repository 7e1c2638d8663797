"""Chooses between GPU kernels and plain torch, and says so when a GPU gets the slow path."""

import functools
import importlib.util
import logging
import os
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl

    HAS_TRITON = True
except ImportError:
    # Enough for the kernel files to import; their kernels are then never launched.
    triton, tl = SimpleNamespace(jit=lambda *args, **kwargs: lambda kernel: kernel), None
    HAS_TRITON = False

FLA_CONFIGS = Path(__file__).with_name("fla_configs")

logger = logging.getLogger(__name__)


@functools.cache
def announce_fallback(what: str, why: str) -> None:
    logger.warning("%s runs in plain torch, which is much slower: %s.", what, why)


def use_triton(device: torch.device) -> bool:
    if device.type == "cuda" and not HAS_TRITON:
        announce_fallback("The model", "Triton is not installed")
    return device.type == "cuda" and HAS_TRITON and _is_recent(device)


def use_tensor_cores(what: str, operand: Tensor) -> bool:
    """The libraries' training kernels round to bf16 or TF32 inside, so an fp32 run avoids them."""
    if operand.is_cuda and operand.dtype != torch.bfloat16:
        announce_fallback(what, "its GPU kernel needs model.dtype=bfloat16")
    return suits_tensor_cores(operand.device, operand.dtype)


def suits_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and _is_recent(device)


@functools.cache
def _is_recent(device: torch.device) -> bool:
    is_recent = torch.cuda.get_device_capability(device) >= (8, 0)
    if not is_recent:
        announce_fallback("The model", "its kernels need an Ampere GPU, or a newer one")
    return is_recent


def use_fla(operand: Tensor) -> bool:
    return use_tensor_cores("KDA training", operand) and _fla_is_ready()


@functools.cache
def _fla_is_ready() -> bool:
    if not HAS_TRITON or importlib.util.find_spec("fla") is None:
        announce_fallback("KDA training", "it needs the packages fla-core and triton")
        return False
    if "FLA_CACHE_MODE" not in os.environ:
        from rlmath.kernels.fla_tuning import skip_autotuning

        skip_autotuning(FLA_CONFIGS / "choices.json")
    return True


def tile(size: int) -> int:
    """The smallest tile that covers `size` and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())
