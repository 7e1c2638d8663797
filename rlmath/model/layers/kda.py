"""The KDA layer: linear attention by the delta rule, with a decay for each key channel."""

from typing import Any

import torch
from torch import Tensor

from rlmath.kernels.forget_gate import bounded_gate, forget_gate
from rlmath.kernels.kda_step import KDAInputs, KDAWeights, kda_step
from rlmath.kernels.packing import Packing
from rlmath.model.cache import Cache, MixerStep, Prefill, Rows
from rlmath.model.layers.delta import DeltaLayer
from rlmath.model.layers.norm import normalize
from rlmath.model.layers.projection import StepWeights, project, project_each


class KDA(DeltaLayer):
    def __init__(self, stock: Any, cache_index: int, least_log_decay: float | None = None) -> None:
        super().__init__(cache_index, stock.num_heads, stock.head_dim)
        self.least_log_decay = least_log_decay
        self.q_proj, self.k_proj, self.v_proj = stock.q_proj, stock.k_proj, stock.v_proj
        self.conv1d, self.forget_gate, self.b_proj = stock.conv1d, stock.forget_gate, stock.b_proj
        # The forget gate and the output gate each have one matrix, or two of low rank.
        self.is_low_rank = hasattr(stock, "g_a_proj")
        if self.is_low_rank:
            self.g_a_proj, self.g_b_proj = stock.g_a_proj, stock.g_b_proj
        else:
            self.g_proj = stock.g_proj
        self.o_norm, self.o_proj = stock.o_norm, stock.o_proj

    def forward(self, x: Tensor, packing: Packing, prefill: Prefill | None) -> Tensor:
        *projected, gates = project_each(x, [self.q_proj], [self.k_proj], [self.v_proj], self._gate_layers)
        q, k, v = self.convolve(projected, packing)
        forget, gate, strength = gates.split([len(layer.weight) for layer in self._gate_layers], dim=1)
        log_decay = self._log_decay(forget).view_as(q)
        output = self.recur([q, k, v, log_decay, strength.float().sigmoid()], packing, prefill)
        if prefill is not None:
            tails = self.memory_in(prefill.cache).tails
            tails[prefill.slots] = torch.cat([packing.tails(part, tails.shape[1]) for part in projected], -1)
        gate = (project(gate, self.g_b_proj) if self.is_low_rank else gate).view_as(output)
        return project(normalize(output, self.o_norm, x.dtype, gate).flatten(1), self.o_proj)

    def make_step(self, fused: StepWeights) -> MixerStep:
        gates, norm = self.forget_gate, self.o_norm
        to_inputs = fused.fuse(self.q_proj, self.k_proj, self.v_proj, *self._gate_layers)
        widths = [sum(to_inputs.widths[:3]), *to_inputs.widths[3:]]
        widen = [fused.fuse(gates.f_b_proj), fused.fuse(self.g_b_proj)] if self.is_low_rank else []
        to_output = fused.fuse(self.o_proj)
        taps = fused.derive(lambda: self.conv1d.weight[:, 0].T.contiguous())
        rate = fused.derive(lambda: self._forget_rate)
        weights = KDAWeights(
            taps, rate, gates.dt_bias, norm.weight, norm.variance_epsilon, self.least_log_decay
        )

        def step(x: Tensor, cache: Cache, rows: Rows) -> Tensor:
            qkv, forget, gate, strength = to_inputs(x).split(widths, dim=1)
            if widen:
                forget, gate = widen[0](forget), widen[1](gate)
            inputs = KDAInputs(qkv, forget, strength, gate)
            return to_output(kda_step(inputs, weights, self.memory_in(cache), rows.slots, rows.ages))

        return step

    def _log_decay(self, forget: Tensor) -> Tensor:
        bias, rate = self.forget_gate.dt_bias, self._forget_rate.repeat_interleave(self.head_shape[1])
        forget = project(forget, self.forget_gate.f_b_proj) if self.is_low_rank else forget
        if self.least_log_decay is None:
            return forget_gate(forget, bias, rate)
        return bounded_gate(forget, bias, rate, self.least_log_decay)

    @property
    def _gate_layers(self) -> tuple[Any, ...]:
        if self.is_low_rank:
            return self.forget_gate.f_a_proj, self.g_a_proj, self.b_proj
        return self.forget_gate.f_proj, self.g_proj, self.b_proj

    @property
    def _forget_rate(self) -> Tensor:
        return self.forget_gate.A_log.float().exp().flatten()
