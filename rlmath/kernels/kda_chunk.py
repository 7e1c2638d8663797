"""The KDA recurrence over packed sequences, with gradients.

Per head, with q and k normalised: S <- (I - beta k k^T) Diag(decay) S + beta k v^T; o = S^T q / sqrt(dim).
Inside this file states are transposed, as [value, key].
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import use_fla
from rlmath.kernels.kda_fused import FusedKDA
from rlmath.kernels.kda_fused.checking import agrees_with
from rlmath.kernels.packing import Packing

CHUNK = 16
KERNEL_DIM = 128


def l2_normalize(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def kda_chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    packing: Packing,
    want_state: bool,
    are_unit: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Takes [tokens, heads, dim] (beta has no dim). Returns outputs, and each sequence's last S.

    `are_unit` says that q and k are normalised already.
    Differences of running sums of `log_decay` stay accurate because `forget_gate` bounds it.
    """
    if run := _gpu_kernel(q):
        # Our tiles and fla's stored configurations are for one width. Zeros change nothing.
        dim = q.shape[-1]
        q, k = (x if are_unit else l2_normalize(x.float()).to(x.dtype) for x in (q, k))
        wide = (x if dim >= KERNEL_DIM else F.pad(x, (0, KERNEL_DIM - dim)) for x in (q, k, v, log_decay))
        output, state = run(*wide, beta, packing, dim**-0.5, want_state)
        return output[..., :dim], state[..., :dim, :dim].mT if want_state else None
    with torch.autocast(q.device.type, enabled=False):
        q, k = (x.float() if are_unit else l2_normalize(x.float()) for x in (q, k))
        output, state = _kda_chunked_torch(q, k, v.float(), log_decay, beta.float(), packing)
    return output.to(v.dtype), state.mT if want_state else None


def _gpu_kernel(q: Tensor) -> Callable[..., tuple[Tensor, Any]] | None:
    """Ours are tuned and tested on Hopper. fla knows which tiles Triton gets wrong on the other cards."""
    # This also configures fla for Transformers' own layers, through which TRL trains.
    if not use_fla(q):
        return None
    _, heads, dim = q.shape
    suits_ours = q.is_cuda and dim <= KERNEL_DIM and torch.cuda.get_device_capability(q.device)[0] == 9
    if suits_ours and agrees_with(_kda_chunked_torch, q.device, q.dtype, heads, KERNEL_DIM):
        return FusedKDA.apply
    return kda_chunked_fla


def kda_chunked_fla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    packing: Packing,
    scale: float,
    want_state: bool,
) -> tuple[Tensor, Tensor | None]:
    from fla.ops.kda import chunk_kda

    output, state = chunk_kda(
        *(x[None] for x in (q, k, v, log_decay, beta)),
        scale=scale,
        output_final_state=want_state,
        state_v_first=True,
        cu_seqlens=packing.offsets,
        cu_seqlens_cpu=packing.cpu_offsets,
    )
    return output.squeeze(0), state


def _kda_chunked_torch(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, packing: Packing
) -> tuple[Tensor, Tensor]:
    _, heads, dim = q.shape
    inputs = (q * dim**-0.5, k, v, log_decay, beta[..., None])
    # Padding has beta = 0 and no decay, so it leaves the state as the last real token did.
    chunks = zip(*(packing.pad(x).transpose(1, 2).split(CHUNK, dim=2) for x in inputs), strict=True)
    state = q.new_zeros(packing.count, heads, dim, dim)
    outputs = []
    for chunk in chunks:
        output, state = _advance(state, *chunk)
        outputs.append(output)
    return packing.unpad(torch.cat(outputs, dim=2).transpose(1, 2)), state


def _advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk of [sequences, heads, time, dim], whose corrections solve a triangular system."""
    elapsed = log_decay.cumsum(2)
    # Key j as token i sees it. Only j <= i is used, where the exponent is never positive.
    # It is often 0, at which `clamp` has no gradient from torch 2.14 on.
    between = elapsed[..., :, None, :] - elapsed[..., None, :, :]
    seen_keys = torch.where(between > 0, 0, between).exp() * k[..., None, :, :]
    key_overlap, query_overlap = (torch.stack([k, q], dim=-2) @ seen_keys.mT).unbind(-2)
    decay = elapsed.exp()
    corrections = torch.linalg.solve_triangular(
        (beta * key_overlap).tril(-1), beta * (v - (k * decay) @ state.mT), upper=False, unitriangular=True
    )
    output = (q * decay) @ state.mT + query_overlap.tril() @ corrections
    return output, state * decay[..., -1:, :] + corrections.mT @ seen_keys[..., -1, :, :]
