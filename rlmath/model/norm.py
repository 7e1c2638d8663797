"""RMS normalisation, always in fp32."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, norm: Any) -> Tensor:
    """`norm` is the Transformers module that holds the weight and the epsilon."""
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.variance_epsilon)
