"""The Gated DeltaNet layer, computed as KDA whose channels share their head's decay.

Its key heads are repeated to match its value heads. Its output gate is SiLU, which is KDA's sigmoid times
the gate itself. fla's own operation would do for training, but refuses its backward pass on Hopper before
Triton 3.7.1.
"""

from typing import Any

import torch
from torch import Tensor

from rlmath.kernels.forget_gate import forget_gate
from rlmath.kernels.kda_step import KDAInputs, KDAWeights, kda_step
from rlmath.kernels.packing import Packing
from rlmath.model.cache import Cache, MixerStep, Prefill, Rows
from rlmath.model.layers.borrowing import borrow_parameters
from rlmath.model.layers.delta import DeltaLayer
from rlmath.model.layers.norm import normalize
from rlmath.model.layers.projection import StepWeights, project, project_each


class GDN(DeltaLayer):
    A_log: Tensor
    dt_bias: Tensor

    def __init__(self, stock: Any, cache_index: int) -> None:
        super().__init__(cache_index, stock.num_v_heads, stock.head_v_dim)
        borrow_parameters(self, stock)
        self.key_heads = stock.num_k_heads
        self.conv1d, self.norm, self.out_proj = stock.conv1d, stock.norm, stock.out_proj
        self.in_proj_qkv, self.in_proj_z = stock.in_proj_qkv, stock.in_proj_z
        self.in_proj_b, self.in_proj_a = stock.in_proj_b, stock.in_proj_a

    def forward(self, x: Tensor, packing: Packing, prefill: Prefill | None) -> Tensor:
        projected, rates, gate = project_each(
            x, [self.in_proj_qkv], [self.in_proj_a, self.in_proj_b], [self.in_proj_z]
        )
        q, k, v = self._by_value_head(*self.convolve(self._split(projected), packing))
        forget, strength = rates.chunk(2, dim=1)
        log_decay = forget_gate(forget, self.dt_bias, self.A_log.float().exp())[..., None].expand_as(v)
        output = self.recur([q, k, v, log_decay, strength.float().sigmoid()], packing, prefill)
        if prefill is not None:
            tails = self.memory_in(prefill.cache).tails
            tails[prefill.slots] = packing.tails(projected, tails.shape[1])[..., self._qkv_columns()]
        gate = gate.view_as(output)
        return project((normalize(output, self.norm, x.dtype, gate) * gate).flatten(1), self.out_proj)

    def make_step(self, fused: StepWeights) -> MixerStep:
        (heads, dim), norm, qkv_columns = self.head_shape, self.norm, self._qkv_columns()
        to_inputs = fused.fuse(self.in_proj_qkv, self.in_proj_a, self.in_proj_b, self.in_proj_z)
        to_output = fused.fuse(self.out_proj)
        forget_columns = to_inputs.widths[0] + torch.arange(heads * dim, device=qkv_columns.device) // dim
        columns = torch.cat([qkv_columns, forget_columns])
        weights = KDAWeights(
            fused.derive(lambda: self.conv1d.weight[qkv_columns, 0].T.contiguous()),
            fused.derive(lambda: self.A_log.float().exp()),
            fused.derive(lambda: self.dt_bias.repeat_interleave(dim)),
            norm.weight,
            norm.variance_epsilon,
        )

        def step(x: Tensor, cache: Cache, rows: Rows) -> Tensor:
            projected = to_inputs(x)
            qkv, forget = projected.index_select(1, columns).tensor_split([len(qkv_columns)], dim=1)
            strength, gate = projected.split(to_inputs.widths, dim=1)[2:]
            inputs = KDAInputs(qkv, forget, strength, gate)
            return to_output(kda_step(inputs, weights, self.memory_in(cache), rows.slots, rows.ages) * gate)

        return step

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        heads, dim = self.head_shape
        return qkv.split([self.key_heads * dim, self.key_heads * dim, heads * dim], dim=-1)

    def _by_value_head(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k = (part.repeat_interleave(self.head_shape[0] // self.key_heads, -2) for part in (q, k))
        return q, k, v

    def _qkv_columns(self) -> Tensor:
        """For each of KDA's channels, the one of this layer that it repeats."""
        taps = self.conv1d.weight
        columns = self._split(torch.arange(len(taps), device=taps.device))
        return torch.cat(self._by_value_head(*(x.view(-1, self.head_shape[1]) for x in columns))).flatten()
