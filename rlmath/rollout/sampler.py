"""Opens the engine that suits a policy, and samples whole batches through it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from rlmath.model.decoder import Decoder
from rlmath.model.policy import Policy
from rlmath.rollout.engine import DecodingEngine
from rlmath.rollout.generate import GenerateEngine
from rlmath.rollout.interface import Group, Request, Reserve, Rollout, RolloutEngine, SamplingParams, Watcher
from rlmath.rollout.lockstep import LockstepEngine
from rlmath.rollout.stopping import StopRule
from rlmath.rollout.weights import SamplingWeights

ENGINE_BATCH = 512
# generate() keeps a full key-value cache and cannot size it to the memory that is free.
GENERATE_BATCH = 32


@dataclass
class DecodeCount:
    tokens: int = 0
    steps: int = 0


class Sampler:
    """Under FSDP2 every process must call it together, even one that has no requests."""

    def __init__(self, policy: Policy, max_batch: int | None = None, watch: Watcher = lambda _: None) -> None:
        self.weights, self.stop_rule, self._watch = SamplingWeights(policy), StopRule(policy.source), watch
        self.count = DecodeCount()
        self.decodes = isinstance(policy.network, Decoder)
        self.peers = policy.network.peers if isinstance(policy.network, Decoder) else None
        self.max_batch = max_batch or (ENGINE_BATCH if self.decodes else GENERATE_BATCH)

    def restart_count(self) -> None:
        self.count = DecodeCount()

    def watch(self, tokens: int) -> None:
        self.count.tokens += tokens
        self.count.steps += tokens > 0
        self._watch(tokens)

    def open(
        self, params: SamplingParams, workload: Sequence[Request], reserve: Reserve | None = None
    ) -> RolloutEngine:
        """The cache is sized to hold `workload` at once, and no later prompt may be any longer."""
        settings = self.weights, params, self.stop_rule, self.max_batch, self.watch
        if self.peers:
            return LockstepEngine(self.peers, *settings, workload or [Request([0], 1, ())], reserve)
        # With nothing to sample, the engine that has no cache still takes part in gathering the weights.
        if self.decodes and workload:
            return DecodingEngine(*settings, workload, reserve)
        return GenerateEngine(*settings)

    def finish(self, groups: Sequence[Group], params: SamplingParams, version: int = 0) -> None:
        """Samples the groups to their end, from the policy's weights as they are now."""
        with closing(self.open(params, [group.request for group in groups])) as engine:
            engine.version = version
            engine.submit(groups)
            while engine.is_busy:
                engine.step()

    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Rollout]]:
        """One group for each request, in order."""
        groups = [Group(request) for request in requests]
        self.finish(groups, params)
        return [group.in_order() for group in groups]
