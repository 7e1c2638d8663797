"""The mixers' two recurrences, over sequences of one length, in a form that a CUDA graph can hold.

Vectors are [tokens, heads, dim], as everywhere in `rlmath.kernels`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmath.kernels.backend import use_fla
from rlmath.kernels.kda_chunk import kda_chunked
from rlmath.kernels.packing import Packing

CHUNK = 128


@torch.compiler.disable
def delta_scan(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, packing: Packing) -> Tensor:
    """KDA's recurrence. A `log_decay` of [tokens, heads, 1] makes it GDN's."""
    log_decay = log_decay.expand_as(k)
    if not use_fla(q):
        return kda_chunked(q, k, v, log_decay, beta, packing, want_state=False)[0]
    from fla.ops.kda import chunk_kda

    # It gets a rectangle. Given offsets, fla keeps index tensors in a cache of four, and would free them
    # under one cell's graph when other cells came.
    rows = (x.unflatten(0, (packing.count, packing.longest)) for x in (q, k, v, log_decay, beta))
    return chunk_kda(*rows, use_qk_l2norm_in_kernel=True, state_v_first=True)[0].flatten(0, 1)


def additive_scan(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, packing: Packing) -> Tensor:
    """Mamba2's recurrence: S <- decay S + k v^T; o = S^T q. `log_decay` is [tokens, heads, 1], in fp32."""
    length = packing.longest
    size = min(CHUNK, length)

    def to_chunks(x: Tensor) -> Tensor:
        rows = x.unflatten(0, (packing.count, length)).transpose(1, 2)
        rows = F.pad(rows, (0, 0, 0, -length % size)) if length % size else rows.contiguous()
        return rows.unflatten(2, (-1, size))

    q, k, v, log_decay = map(to_chunks, (q, k, v, log_decay))
    log_decay = log_decay.squeeze(-1)
    fades = _fades(log_decay).to(q.dtype)
    output = (q @ k.mT * fades) @ v
    if length > size:
        written = k.mT @ (v * fades[..., -1, :, None])
        # A chunk starts from the state that the one before it ends with.
        carried = F.pad(_fades(log_decay.sum(-1))[..., :-1, :], (0, 0, 1, 0))
        states = (carried.to(v.dtype) @ written.flatten(-2)).view_as(written)
        output = torch.addcmul(output, q @ states, log_decay.cumsum(-1).exp()[..., None].to(v.dtype))
    return output.flatten(2, 3)[:, :, :length].transpose(1, 2).flatten(0, 1)


def _fades(log_decay: Tensor) -> Tensor:
    """[..., i, j] is the share of what came at time j that is left at time i, and 0 for a later j."""
    # Each span is summed by itself. Differences of one running sum would cost the gradient two digits.
    columns = log_decay[..., None].expand(*log_decay.shape, log_decay.shape[-1])
    return columns.tril(-1).cumsum(-2).exp().tril()
