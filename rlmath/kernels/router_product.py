"""The router's logits in fp32, on tensor cores.

An fp32 weight is the exact sum of three bf16 terms, and their products with a bf16 input are exact in fp32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import suits_tensor_cores
from rlmath.kernels.logprobs import matmul_fp32


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """x: [tokens, hidden]; weight: [experts, hidden]. It has gradients."""
    if suits_tensor_cores(x.device, x.dtype):
        return SplitProduct.apply(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight.float())


def router_terms(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[terms, experts, hidden]: the weight as `multiply_terms` reads it, for inputs of `dtype`."""
    return split_exactly(weight) if suits_tensor_cores(weight.device, dtype) else weight.float()[None]


def multiply_terms(x: Tensor, terms: Tensor) -> Tensor:
    """[tokens, terms, experts], whose sum over the terms is the logits."""
    return matmul_fp32(x, terms.flatten(0, 1).T).unflatten(1, terms.shape[:2])


def split_exactly(weight: Tensor) -> Tensor:
    if weight.dtype == torch.bfloat16:
        return weight[None]
    high = weight.bfloat16()
    middle = (rest := weight - high).bfloat16()
    return torch.stack([high, middle, (rest - middle).bfloat16()])


class SplitProduct(torch.autograd.Function):
    """Only the choice of experts needs fp32. The gradients take bf16 operands, as every other layer's do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return multiply_terms(x, split_exactly(weight)).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        (x, weight), grad = ctx.saved_tensors, grad.bfloat16()
        return grad @ weight.bfloat16(), matmul_fp32(grad.T, x) if ctx.needs_input_grad[1] else None
