"""The mixture-of-experts layer. Both passes return the experts that they used."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmath.kernels.experts import apply_experts, experts_step


class MoE(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.experts, self.gate, self.shared_experts = stock.experts, stock.gate, stock.shared_experts

    def forward(self, x: Tensor, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
        chosen, weights = self._route(x, replayed)
        routed = apply_experts(x, chosen, weights, self.experts.gate_up_proj, self.experts.down_proj)
        return routed + self.shared_experts(x), chosen

    def step(self, x: Tensor) -> tuple[Tensor, Tensor]:
        chosen, weights = self._route(x, None)
        routed = experts_step(x, chosen, weights, self.experts.gate_up_proj, self.experts.down_proj)
        return routed + self.shared_experts(x), chosen

    def _route(self, x: Tensor, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
        """Replay fixes only the choice. The weights are computed anew, so that the router still learns."""
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(x.float(), self.gate.weight.float()).sigmoid()
        chosen = self._choose(scores.detach()) if replayed is None else replayed.long()
        weights = scores.gather(1, chosen)
        if self.gate.norm_topk_prob:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return chosen, weights * self.gate.routed_scaling_factor

    def _choose(self, scores: Tensor) -> Tensor:
        gate = self.gate
        scores = scores + gate.e_score_correction_bias
        if gate.topk_group < gate.num_group:
            # Only the groups whose two best experts score highest stay in the running.
            groups = scores.unflatten(1, (gate.num_group, -1))
            losers = (
                groups.topk(2).values.sum(-1).topk(gate.num_group - gate.topk_group, largest=False).indices
            )
            scores = groups.scatter(1, losers[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(
                1
            )
        return scores.topk(gate.top_k, sorted=False).indices
