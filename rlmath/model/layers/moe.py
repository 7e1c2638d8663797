"""The feed-forward layers. Both passes of each return an output, and the experts that they used, if any."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from rlmath.kernels.dense_swiglu import dense_swiglu
from rlmath.kernels.experts import apply_experts
from rlmath.kernels.experts_step import experts_step
from rlmath.kernels.held_experts import held_step
from rlmath.kernels.router_product import multiply_terms, router_logits, router_terms
from rlmath.kernels.routing import Rule, route
from rlmath.model.experts import matrices
from rlmath.model.experts.format import stack_shape
from rlmath.model.experts.split import SplitExperts
from rlmath.model.layers.activations import Activations
from rlmath.model.layers.projection import StepWeights, project, project_each

FeedForwardStep = Callable[[Tensor], tuple[Tensor, Tensor | None]]


class MLP(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = stock.gate_proj, stock.up_proj, stock.down_proj

    @property
    def activations(self) -> Activations:
        """It keeps both inputs of the activation, and its output too if anything in `down_proj` learns."""
        inner, learns = len(self.gate_proj.weight), any(p.requires_grad for p in self.down_proj.parameters())
        return Activations(widest=inner, kept=(4 + 2 * learns) * inner)

    def forward(self, x: Tensor, replayed: None = None) -> tuple[Tensor, None]:
        gate, up = project_each(x, [self.gate_proj], [self.up_proj])
        return project(dense_swiglu(gate, up), self.down_proj), None

    def make_step(self, fused: StepWeights) -> FeedForwardStep:
        widen, narrow = fused.fuse(self.gate_proj, self.up_proj), fused.fuse(self.down_proj)

        def step(x: Tensor) -> tuple[Tensor, None]:
            return narrow(dense_swiglu(*widen.split(x))), None

        return step


class MoE(nn.Module):
    """Routed experts beside a shared one. Subclasses say how they are chosen, and what the shared one is."""

    def __init__(self, stock: Any, rule: Rule) -> None:
        super().__init__()
        self.experts, self.gate, self.rule = stock.experts, stock.gate, rule

    @property
    def activations(self) -> Activations:
        down, active = self.experts.down_proj, self.gate.top_k
        _, hidden, inner = stack_shape(self.experts, "down_proj")
        pair = 4 * inner + down.requires_grad * 2 * (inner + hidden)
        # Loosely, since a gate on the shared expert keeps its output too.
        shared = sum(8 * child.activations.widest for child in self.children() if isinstance(child, MLP))
        return Activations(widest=active * hidden, kept=active * pair + shared)

    def forward(self, x: Tensor, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = router_logits(x, self.gate.weight)
        chosen, weights = route(logits, self._bias, self.rule, replayed)
        # The routed experts go last: recomputing the layer then stops short of their second product.
        return self._shared(x) + self._routed(x, chosen, weights), chosen

    def make_step(self, fused: StepWeights) -> FeedForwardStep:
        shared, (gate_up, down) = self._make_shared_step(fused), matrices(self.experts)
        terms = fused.derive(lambda: router_terms(self.gate.weight, fused.dtype))

        def step(x: Tensor) -> tuple[Tensor, Tensor]:
            logits = multiply_terms(x, terms)
            return experts_step(x, logits, self._bias, self.rule, gate_up, down, shared(x))

        def step_among_peers(x: Tensor) -> tuple[Tensor, Tensor]:
            """Every peer routes all the tokens, which is quicker than sending their routes too."""
            peers, held = self.experts.peers, self.experts.held
            tokens, own = peers.gather(x), peers.share(peers.size * len(x))
            logits = multiply_terms(tokens, terms)
            extra = F.pad(shared(x), (0, 0, own.start, len(tokens) - own.stop))
            parts, chosen = held_step(tokens, logits, self._bias, self.rule, held, gate_up, down, extra)
            return peers.sum_back(parts), chosen[own.start : own.stop]

        return step_among_peers if isinstance(self.experts, SplitExperts) else step

    def _routed(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if isinstance(self.experts, SplitExperts):
            return self.experts(x, chosen, weights)
        return apply_experts(x, chosen, weights, *matrices(self.experts))

    @property
    def _bias(self) -> Tensor | None:
        return None

    def _shared(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _make_shared_step(self, fused: StepWeights) -> Callable[[Tensor], Tensor]:
        raise NotImplementedError


class SoftmaxMoE(MoE):
    """The chosen experts share a softmax, and the shared one has a gate of its own."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock, Rule(stock.gate.top_k, normalize=True, scale=1.0, is_softmax=True))
        self.shared_expert, self.shared_expert_gate = MLP(stock.shared_expert), stock.shared_expert_gate

    def _shared(self, x: Tensor) -> Tensor:
        return self.shared_expert(x)[0] * project(x, self.shared_expert_gate).sigmoid()

    def _make_shared_step(self, fused: StepWeights) -> Callable[[Tensor], Tensor]:
        shared, gate = self.shared_expert.make_step(fused), fused.fuse(self.shared_expert_gate)
        return lambda x: shared(x)[0] * gate(x).sigmoid()


class SigmoidMoE(MoE):
    """Each expert is scored alone. A bias balances their load, and a token may be held to some groups."""

    def __init__(self, stock: Any) -> None:
        gate = stock.gate
        rule = Rule(gate.top_k, gate.norm_topk_prob, gate.routed_scaling_factor)
        super().__init__(stock, rule._replace(groups=gate.num_group, kept_groups=gate.topk_group))
        self.shared_experts = MLP(stock.shared_experts)

    def _shared(self, x: Tensor) -> Tensor:
        return self.shared_experts(x)[0]

    def _make_shared_step(self, fused: StepWeights) -> Callable[[Tensor], Tensor]:
        shared = self.shared_experts.make_step(fused)
        return lambda x: shared(x)[0]

    @property
    def _bias(self) -> Tensor:
        return self.gate.e_score_correction_bias
