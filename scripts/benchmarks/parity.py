"""How far the engine and the stock model, in bf16, are from an fp32 pass that replays their own experts."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from benchmarks.setup import Row, Setup
from rlmath.model.batch import Batch
from rlmath.model.experts import matrices, routed_experts
from rlmath.model.experts.format import STACKS
from rlmath.model.policy import Policy, make_network
from rlmath.rollout.interface import Rollout, SamplingParams
from rlmath.rollout.sampler import Sampler


def run(setup: Setup) -> Iterator[Row]:
    policy = setup.load()
    first = Sampler(policy).sample(setup.requests(2, 2), SamplingParams(setup.size(64)))[0]
    policy.network(Batch.pack(first, setup.device)).logprobs.mean().backward()
    # So large a step that an engine which missed it would be far outside the rounding error.
    torch.optim.AdamW([p for p in policy.network.parameters() if p.requires_grad], lr=3e-2).step()

    # A batch of 8 is large enough to defer its KDA writes.
    group = Sampler(policy).sample(setup.requests(1, 8), SamplingParams(setup.size(4096)))[0]
    rollouts = [max(group, key=lambda rollout: len(rollout.tokens))]
    ours, stock = _error(policy, rollouts), _error(policy, [_through_stock(policy, r) for r in rollouts])
    assert policy.adapter is not None
    with policy.adapter.disable_adapter():
        moved = _error(policy, rollouts)
    yield {
        "tokens": sum(len(rollout.tokens) for rollout in rollouts),
        "engine_error": ours,
        "stock_error": stock,
        "ratio": ours / stock,
        "moved_by_update": moved,
    }


@torch.no_grad()
def _error(policy: Policy, rollouts: list[Rollout]) -> float:
    # It widens each weight as it comes to it, so the model stays in bf16.
    exact = make_network(policy.stock, torch.float32)(Batch.pack(rollouts, policy.network.device)).logprobs
    return float(np.abs(np.concatenate([r.logprobs for r in rollouts]) - exact.cpu().numpy()).mean())


@torch.no_grad()
def _through_stock(policy: Policy, rollout: Rollout) -> Rollout:
    """The same tokens, with the log-probs and the experts of Transformers' forward pass."""
    chosen: list[torch.Tensor] = []
    routers = [layer.mlp.gate for layer in policy.stock.model.layers if hasattr(layer.mlp, "experts")]
    hooks = [router.register_forward_hook(lambda _, __, out: chosen.append(out[2])) for router in routers]
    tokens = torch.tensor(rollout.prompt + rollout.tokens, device=policy.network.device)
    with policy.network.autocast(), _widening_experts(policy):
        logits = policy.stock(tokens[None, :-1], use_cache=False).logits[0, len(rollout.prompt) - 1 :]
    for hook in hooks:
        hook.remove()
    logprobs = logits.float().log_softmax(-1).gather(1, tokens[len(rollout.prompt) :, None])[:, 0]
    experts = torch.stack(chosen, dim=1).cpu().numpy() if chosen else None
    return dataclasses.replace(rollout, logprobs=logprobs.cpu().numpy(), experts=experts)


@contextmanager
def _widening_experts(policy: Policy) -> Iterator[None]:
    """The stock model knows no packed format, so each layer gets its rounded weights in bf16 as it runs."""
    stored: dict[str, torch.Tensor] = {}

    def widen(experts: torch.nn.Module, _: object) -> None:
        for stack, packed in zip(STACKS, matrices(experts), strict=True):
            stored[stack] = getattr(experts, stack)
            setattr(experts, stack, torch.nn.Parameter(packed.widened(torch.bfloat16)))

    def put_back(experts: torch.nn.Module, *_: object) -> None:
        for stack, weight in stored.items():
            setattr(experts, stack, weight)

    with ExitStack() as hooks:
        for experts in routed_experts(policy.stock).values():
            hooks.enter_context(experts.register_forward_pre_hook(widen))
            hooks.enter_context(experts.register_forward_hook(put_back))
        yield
