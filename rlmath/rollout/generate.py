"""Samples any other causal LM through Transformers' `generate()`, with the engine's sampling rule."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rlmath.model.network import PaddedNetwork
from rlmath.rollout.interface import Request, Rollout, SamplingParams, check_finite
from rlmath.rollout.sampling import draw_uniforms, sample_tokens


class _Chooser:
    """A logits processor that samples the token itself, and leaves greedy decoding no other choice."""

    def __init__(self, uniforms: Tensor, params: SamplingParams) -> None:
        self.uniforms, self.params = uniforms, params
        self.logprobs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens, logprobs = sample_tokens(scores.float(), self.uniforms[:, len(self.logprobs)], self.params)
        self.logprobs.append(logprobs)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)


class GenerateSampler:
    def __init__(self, network: PaddedNetwork, stop_ids: frozenset[int], max_batch: int) -> None:
        self.network, self.stop_ids, self.max_batch = network, stop_ids, max_batch

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Rollout]]:
        jobs = [
            (number, index) for number, request in enumerate(requests) for index in range(request.samples)
        ]
        # Like lengths together, for less padding. The sort is stable, so each group stays in order.
        jobs.sort(key=lambda job: -len(requests[job[0]].prompt))
        groups: list[list[Rollout]] = [[] for _ in requests]
        for start in range(0, len(jobs), self.max_batch):
            batch = jobs[start : start + self.max_batch]
            rollouts = self._generate([(requests[number], index) for number, index in batch], params)
            for (number, _), rollout in zip(batch, rollouts, strict=True):
                groups[number].append(rollout)
        return groups

    def _generate(self, jobs: list[tuple[Request, int]], params: SamplingParams) -> list[Rollout]:
        model, device = self.network.stock, self.network.device
        prompts = [request.prompt for request, _ in jobs]
        width = max(map(len, prompts))
        padded = torch.stack([F.pad(torch.tensor(p), (width - len(p), 0), value=-1) for p in prompts]).to(
            device
        )
        uniforms = np.stack([draw_uniforms(request, index, params.max_new_tokens) for request, index in jobs])
        chooser = _Chooser(torch.from_numpy(uniforms).to(device), params)

        # A checkpoint's own settings, such as a repetition penalty, would change the policy. So would the
        # training mode that activation checkpointing leaves on, which drops the key-value cache.
        own_settings, in_training = model.generation_config, [m for m in model.modules() if m.training]
        model.generation_config = GenerationConfig(
            max_new_tokens=params.max_new_tokens,
            eos_token_id=sorted(self.stop_ids) or None,
            pad_token_id=min(self.stop_ids, default=0),
            do_sample=False,
            use_cache=True,
        )
        try:
            with self.network.autocast():
                output = model.eval().generate(
                    padded.clamp(min=0),
                    attention_mask=(padded >= 0).long(),
                    logits_processor=LogitsProcessorList([chooser]),
                )
        finally:
            model.generation_config = own_settings
            for module in in_training:
                module.training = True

        logprobs = torch.stack(chooser.logprobs, dim=1).cpu().numpy()
        return [
            self._rollout(*row) for row in zip(prompts, output[:, width:].tolist(), logprobs, strict=True)
        ]

    def _rollout(self, prompt: list[int], tokens: list[int], logprobs: np.ndarray) -> Rollout:
        for length, token in enumerate(tokens, start=1):
            if token in self.stop_ids:
                return Rollout(prompt, tokens[:length], check_finite(logprobs[:length]), None, "stop")
        return Rollout(prompt, tokens, check_finite(logprobs[: len(tokens)]), None, "length")
