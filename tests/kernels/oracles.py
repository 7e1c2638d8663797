"""The formulas as they are printed, for float64 inputs."""

import torch
import torch.nn.functional as F


def convolve(x, weight):
    padded = F.pad(x.T, (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], groups=len(weight))).T


def recurrence(q, k, v, log_decay, beta, state):
    """The paper's formula in float64, matrix by matrix, with the state as [heads, key, value]."""
    dim, outputs = q.shape[-1], []
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    for t in range(len(q)):
        key, strength = k[t, :, :, None], beta[t, :, None, None]
        erase = torch.eye(dim, dtype=torch.float64, device=q.device) - strength * key @ key.mT
        state = erase @ torch.diag_embed(log_decay[t].exp()) @ state + strength * key @ v[t, :, None, :]
        outputs.append((state.mT @ q[t, :, :, None])[..., 0] / dim**0.5)
    return torch.stack(outputs), state
