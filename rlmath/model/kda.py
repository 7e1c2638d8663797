"""The Kimi Delta Attention layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmath.kernels.kda_chunk import kda_chunked
from rlmath.kernels.kda_step import kda_step
from rlmath.kernels.packing import Packing
from rlmath.kernels.short_conv import short_conv, short_conv_step
from rlmath.model.cache import Cache, Prefill, Rows
from rlmath.model.norm import rms_norm


class KDA(nn.Module):
    def __init__(self, stock: Any, cache_index: int) -> None:
        super().__init__()
        self.cache_index = cache_index
        self.head_shape = (stock.num_heads, stock.head_dim)
        self.q_proj, self.k_proj, self.v_proj = stock.q_proj, stock.k_proj, stock.v_proj
        self.conv1d, self.forget_gate, self.b_proj = stock.conv1d, stock.forget_gate, stock.b_proj
        self.g_a_proj, self.g_b_proj = stock.g_a_proj, stock.g_b_proj
        self.o_norm, self.o_proj = stock.o_norm, stock.o_proj

    def forward(self, x: Tensor, packing: Packing, prefill: Prefill | None) -> Tensor:
        projected = self._project(x)
        qkv = short_conv(projected, self.conv1d.weight[:, 0], packing)
        q, k, v = qkv.unflatten(1, (3, *self.head_shape)).unbind(1)
        output, state = kda_chunked(q, k, v, *self._gates(x), packing, want_state=prefill is not None)
        if prefill is not None and state is not None:
            prefill.cache.state[self.cache_index, prefill.slots] = state
            tails = prefill.cache.tails[self.cache_index]
            tails[prefill.slots] = packing.tails(projected, tails.shape[1])
        return self._finish(output, x)

    def step(self, x: Tensor, cache: Cache, rows: Rows) -> Tensor:
        layer = self.cache_index
        qkv = short_conv_step(self._project(x), self.conv1d.weight[:, 0], cache.tails[layer], rows.slots)
        qkv = qkv.unflatten(1, (3, *self.head_shape))
        output = kda_step(
            qkv, *self._gates(x), cache.state[layer], cache.journal[layer], rows.slots, rows.ages
        )
        return self._finish(output, x)

    def _project(self, x: Tensor) -> Tensor:
        return torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], dim=-1)

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log-decay of each key channel, and the write strength of each head."""
        gate = self.forget_gate
        # The stock gate spells softplus out, and its gradient overflows at an input of 89.
        interval = F.softplus(gate.f_b_proj(gate.f_a_proj(x)) + gate.dt_bias.float())
        log_decay = -gate.A_log.float().exp().view(-1, 1) * interval.unflatten(1, self.head_shape)
        return log_decay, self.b_proj(x).float().sigmoid()

    def _finish(self, output: Tensor, x: Tensor) -> Tensor:
        gate = self.g_b_proj(self.g_a_proj(x)).float().sigmoid()
        return self.o_proj((rms_norm(output, self.o_norm).flatten(1) * gate).to(x.dtype))
