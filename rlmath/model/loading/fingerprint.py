"""Tells one base model from another by a sample of each weight, in whichever dtype or format."""

import hashlib
from typing import Any

import torch
from transformers import PreTrainedModel

from rlmath.kernels.experts import Stored
from rlmath.kernels.fp8 import quantize
from rlmath.model.experts import routed_experts
from rlmath.model.families import family_of

SAMPLED = 64


def keep_sample(experts: Any, stack: str, given: Stored) -> None:
    """Packing loses too much to recognise a stack by, so its last rows are set aside first."""
    last = given.some(slice(-1, None)).widened(torch.bfloat16)[0].detach()
    rows = -(-SAMPLED // last.shape[1])
    experts.register_buffer(f"{stack}_sample", last[-rows:].clone(), persistent=False)


def fingerprint(model: PreTrainedModel) -> str:
    family = family_of(model.config)
    experts, samples = routed_experts(model) if family else {}, []
    for name, parameter in sorted(model.named_parameters()):
        sample, (owner, _, stack) = parameter.detach(), name.rpartition(".")
        if family and owner in experts:
            sample = getattr(experts[owner], f"{stack}_sample", sample[-1])
            sample = quantize(sample.bfloat16())[0] if family.rounds_fingerprint else sample
        samples.append(sample.flatten()[-SAMPLED:].bfloat16().float().cpu())
    return hashlib.sha256(torch.cat(samples).numpy().tobytes()).hexdigest()[:16]
