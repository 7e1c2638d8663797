"""Checks the kernels as they were compiled here.

The assemblers that Triton has shipped get some kernels for Hopper's tensor cores wrong, without a word. Which
ones depends on their tiles and on Triton's version, and we cannot run every version that a user may have.
"""

import functools
import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from rlmath.kernels.kda_fused import FusedKDA
from rlmath.kernels.packing import CHUNK, Packing

LENGTHS, TOLERANCE = [2 * CHUNK + 9], 0.02

logger = logging.getLogger(__name__)


@functools.cache
def agrees_with(
    reference: Callable[..., tuple[Tensor, Tensor]],
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    dim: int,
) -> bool:
    """The reference runs on the CPU, in fp32, for one head."""
    # The caller may be inside a pass that is checkpointed, or that has no gradients.
    with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        random = torch.Generator().manual_seed(0)
        q, k, v, forget, upstream = torch.randn(5, sum(LENGTHS), 1, dim, generator=random)
        inputs = [
            F.normalize(q, dim=-1),
            F.normalize(k, dim=-1),
            v,
            -0.05 * forget**2,
            forget[..., 0].sigmoid(),
        ]
        output, state = reference(*(x.requires_grad_() for x in inputs), Packing(LENGTHS, q.device))
        expected = [output, state, output, output, *torch.autograd.grad(output, inputs, upstream)]

        def for_all_heads(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
            return x.detach().to(device, dtype).repeat_interleave(heads, 1)

        inputs = [*(for_all_heads(x, dtype) for x in inputs[:3]), *map(for_all_heads, inputs[3:])]
        # Prefill, scoring and training each compile a kernel of their own.
        others = Packing(LENGTHS, device), dim**-0.5
        found = [*FusedKDA.apply(*inputs, *others, True), FusedKDA.apply(*inputs, *others, False)[0]]
        output, _ = FusedKDA.apply(*(x.requires_grad_() for x in inputs), *others, False)
        found += [output, *torch.autograd.grad(output, inputs, for_all_heads(upstream, dtype))]

    pairs = zip(found, map(for_all_heads, expected), strict=True)
    agrees = all((ours.detach() - exact).norm() < TOLERANCE * exact.norm() for ours, exact in pairs)
    if not agrees:
        logger.warning(
            "This Triton compiles rlmath's KDA kernels wrongly, so fla's run instead, which are slower. "
            "Another version of Triton may mend that."
        )
    return agrees
