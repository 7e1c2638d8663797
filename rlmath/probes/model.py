"""The small model around a mixer: pre-norm layers with a SwiGLU each, and no position encoding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmath.kernels.packing import Packing
from rlmath.probes.fusion import fused
from rlmath.probes.grids import Grid
from rlmath.probes.mixers import EPSILON, MIXER_LAYERS, linear


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mixer_norm, self.mlp_norm = nn.RMSNorm(width, EPSILON), nn.RMSNorm(width, EPSILON)
        self.up, self.down = linear(width, 2 * width), linear(width, width)

    def forward(self, x: Tensor, mixer: nn.Module, packing: Packing) -> Tensor:
        return self._after_mixer(x, mixer(self._before_mixer(x), packing))

    @fused
    def _before_mixer(self, x: Tensor) -> Tensor:
        # Cast once, where autocast would cast for each of the mixer's projections.
        return self.mixer_norm(x).to(compute_dtype(x.device))

    @fused
    def _after_mixer(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + mixed
        gate, up = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class ProbeModel(nn.Module):
    def __init__(self, mixer: str, vocabulary: int, grid: Grid) -> None:
        super().__init__()
        width = grid.heads * grid.head_dim
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(grid.layers))
        self.norm, self.head = nn.RMSNorm(width, EPSILON), linear(width, grid.symbols)
        # Drawn last, so that under one seed the rest starts the same for every mixer.
        self.mixers = nn.ModuleList(MIXER_LAYERS[mixer](grid.heads, grid.head_dim) for _ in self.layers)

    def forward(self, tokens: Tensor, packing: Packing) -> Tensor:
        """Takes [tokens], and returns fp32 logits over the symbols."""
        # A CUDA graph cannot use the cache of cast weights.
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda, cache_enabled=False):
            x = self.embedding(tokens)
            for layer, mixer in zip(self.layers, self.mixers, strict=True):
                x = layer(x, mixer, packing)
            return self._logits(x)

    @fused
    def _logits(self, x: Tensor) -> Tensor:
        return self.head(self.norm(x)).float()


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32
