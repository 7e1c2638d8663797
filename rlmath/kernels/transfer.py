"""Copies to a GPU that wait in its queue, so that the host can go on launching kernels."""

import numpy as np
import torch
from torch import Tensor


def send(values: list | np.ndarray | Tensor, device: torch.device) -> Tensor:
    return stage(values, device).to(device, non_blocking=True)


def stage(values: list | np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory can be queued behind work that is still running."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor
