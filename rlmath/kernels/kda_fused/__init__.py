"""KDA over packed sequences in our own Triton kernels, with gradients.

Take one head, and a chunk that starts from the state S. Let `keys` and `reads` be the products of each k and
each q with the chunk's earlier keys, decayed over the tokens between. Then

    corrections = (I + diag(beta) keys)^-1 diag(beta) (v - k_since S)
    output      = q_since S + reads corrections
    next S      = diag(total) S + k_until^T corrections

where `since` is the decay since the chunk began, `until` the decay until it ends, and `total` all of it.
`within` computes what needs no state, for all chunks at once, and `across` carries states between them.
"""

from typing import Any

import torch
from torch import Tensor

from rlmath.kernels.kda_fused import across, gradients, within
from rlmath.kernels.packing import Packing

# Beta's gradient is found by dividing by its square. A token that writes this little changes nothing.
LEAST_BETA = 1e-9


class FusedKDA(torch.autograd.Function):
    """Takes [tokens, heads, dim], with unit q and k. The last states, as [value, key], have no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        packing: Packing,
        scale: float,
        want_state: bool,
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v, log_decay, beta = (x.contiguous() for x in (q, k, v, log_decay, beta.clamp(min=LEAST_BETA)))
        ctx.chunks, ctx.scale = packing.chunks, scale
        faded = within.fade(q, k, log_decay, ctx.chunks, scale)
        pairs = within.pair(q, k, log_decay, beta, ctx.chunks, scale)
        corrections = torch.empty_like(v) if any(ctx.needs_input_grad) else None
        output, last = across.outputs(faded, pairs, v, beta, ctx.chunks, corrections, want_state)
        ctx.save_for_backward(q, k, log_decay, beta, corrections, *pairs)
        ctx.set_materialize_grads(False)
        if last is not None:
            ctx.mark_non_differentiable(last)
        return output, last

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        (q, k, log_decay, beta, corrections, *pairs), grad = ctx.saved_tensors, grad.contiguous()
        faded = within.fade(q, k, log_decay, ctx.chunks, ctx.scale)
        states = across.states(faded, corrections, ctx.chunks)
        grad_v, grad_states = across.gradients(faded, within.Pairs(*pairs), grad, beta, ctx.chunks)
        del faded
        grad_q, grad_k, grad_log_decay, grad_beta, *grad_pairs = gradients.through_states(
            (q, k, log_decay, beta), (corrections, states), (grad, grad_v, grad_states), ctx.chunks, ctx.scale
        )
        gradients.add_through_pairs(
            (q, k, log_decay), grad_pairs, (grad_q, grad_k, grad_log_decay), ctx.chunks
        )
        return grad_q, grad_k, grad_v, grad_log_decay, grad_beta, None, None, None
