import gc
import weakref

import numpy as np
import pytest
import torch

from rlmath.errors import UserError
from rlmath.kernels.kda_recurrence import JOURNAL_LENGTH, choose_tiling
from rlmath.model.batch import Batch
from rlmath.model.cache import Cache
from rlmath.recipe.schema import LoraSpec
from rlmath.rollout.capacity import Capacity, plan_capacity
from rlmath.rollout.interface import Request, SamplingParams
from rlmath.rollout.runner import Runner, bucket
from rlmath.rollout.sampler import Sampler
from tests.helpers import (
    EVERY_LINEAR,
    KERNEL_DEVICE,
    TINY_KIMI,
    TINY_MISTRAL,
    WIDE_KIMI,
    make_policy,
    move_adapter,
    needs_triton,
    oracle,
    random_tokens,
    stock_distributions,
    stock_logprobs,
)

TOLERANCE = 1e-4
# Prompts that end on each side of a page's edge, and one with nothing to prefill.
REQUESTS = [
    Request(random_tokens(n, n), samples, (n,)) for n, samples in [(64, 3), (1, 2), (65, 1), (130, 4), (7, 3)]
]
PARAMS = SamplingParams(max_new_tokens=20, temperature=0.9)
# A twelfth of the tokens end a rollout, so that lengths differ and slots turn over.
MANY_ENDS = {"eos_token_id": list(range(20))}


def sample(sampler, requests=REQUESTS, params=PARAMS):
    groups = sampler.sample(requests, params)
    assert [[r.prompt for r in group] for group in groups] == [[r.prompt] * r.samples for r in requests]
    return [rollout for group in groups for rollout in group]


@torch.no_grad()
def errors(rollouts, model, temperature=PARAMS.temperature):
    logprobs = np.concatenate([rollout.logprobs for rollout in rollouts])
    return np.abs(logprobs - stock_logprobs(model, rollouts, temperature).numpy())


def spy_on(monkeypatch, method):
    calls, original = [], getattr(Runner, method)
    monkeypatch.setattr(Runner, method, lambda self, *args: (calls.append(args[0]), original(self, *args))[1])
    return calls


@pytest.mark.parametrize("config", [TINY_KIMI, TINY_MISTRAL], ids=["engine", "generate"])
def test_logprobs_match_the_stock_model_before_and_after_optimizer_steps(config, device):
    policy = make_policy(config | MANY_ENDS, device=device)
    sampler, before = Sampler(policy, max_batch=3), oracle(policy)
    rollouts = sample(sampler)
    assert errors(rollouts, before).max() < TOLERANCE
    assert {rollout.stop_reason for rollout in rollouts} == {"stop", "length"}
    for rollout in rollouts:
        ends = [token in policy.source.stop_ids for token in rollout.tokens]
        assert ends == (
            [False] * 20 if rollout.stop_reason == "length" else [False] * (len(ends) - 1) + [True]
        )

    optimizer = torch.optim.AdamW(policy.network.parameters(), lr=1e-3)
    for _ in range(2):
        policy.network(Batch.pack(rollouts, device)).logprobs.mean().backward()
        optimizer.step()
    rollouts = sample(sampler)
    assert errors(rollouts, oracle(policy)).max() < TOLERANCE
    assert errors(rollouts, before).mean() > 10 * TOLERANCE


@pytest.mark.parametrize("targets", [EVERY_LINEAR, ["kv_b_proj"]], ids=["all", "absorbed"])
def test_the_engine_follows_an_adapter(targets, device):
    policy = make_policy(TINY_KIMI | MANY_ENDS, LoraSpec(rank=4, targets=targets), device=device)
    sampler, base = Sampler(policy, max_batch=3), oracle(policy)
    move_adapter(policy)
    rollouts = sample(sampler)
    assert errors(rollouts, oracle(policy)).max() < TOLERANCE
    assert errors(rollouts, base).mean() > 10 * TOLERANCE


@pytest.mark.parametrize("kind", ["linear_attention", "full_attention"])
def test_a_model_of_one_kind_of_layer_decodes_across_pages(kind, device):
    config = TINY_KIMI | {"layer_types": [kind] * 4, "mlp_layer_types": ["dense"] * 4}
    policy = make_policy(config, device=device)
    rollouts = sample(Sampler(policy), REQUESTS[:3], SamplingParams(130, PARAMS.temperature))
    assert max(len(rollout.tokens) for rollout in rollouts) == 130
    assert errors(rollouts, oracle(policy)).max() < TOLERANCE


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the kernels for real")
def test_the_engine_matches_the_stock_model_through_the_triton_kernels(monkeypatch):
    for kernel in ("kda_step", "mla_step", "experts_step", "add_norm"):
        monkeypatch.setattr(f"rlmath.kernels.{kernel}.use_triton", lambda device: True)
    monkeypatch.setattr("rlmath.kernels.kda_step.choose_tiling", lambda _: choose_tiling(8192))
    policy = make_policy(TINY_KIMI | {"num_hidden_layers": 2, "layer_types": TINY_KIMI["layer_types"][:2]})
    runners, step = set(), Runner.step
    monkeypatch.setattr(Runner, "step", lambda self, inputs: (runners.add(self), step(self, inputs))[1])
    rollouts = sample(Sampler(policy, max_batch=2), REQUESTS[:1], SamplingParams(6, PARAMS.temperature))
    assert errors(rollouts, oracle(policy)).max() < TOLERANCE
    # The third rollout joined at step 6 and kept the first two's rhythm, so it flushed at step 9 of 12.
    (runner,) = runners
    assert (runner.cache.part("counts", 0)[runner.stepped_slot] == 12 - JOURNAL_LENGTH).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tiled_for", [512, 8192])
def test_samples_forked_between_flushes_match_the_stock_model(tiled_for, monkeypatch):
    monkeypatch.setattr("rlmath.kernels.kda_step.choose_tiling", lambda _: choose_tiling(tiled_for))
    logged_at_forks, fork = set(), Cache.fork

    def watched_fork(cache, *arguments):
        logged_at_forks.add(int(cache.part("counts", 0)[arguments[-1], 0]))
        fork(cache, *arguments)

    monkeypatch.setattr(Cache, "fork", watched_fork)
    policy = make_policy(TINY_KIMI | MANY_ENDS, device=KERNEL_DEVICE)
    assert errors(sample(Sampler(policy, max_batch=5)), oracle(policy)).max() < TOLERANCE
    assert len(logged_at_forks - {0, JOURNAL_LENGTH}) > 1


@pytest.mark.parametrize("lora", [None, LoraSpec(targets=EVERY_LINEAR)], ids=["full", "lora"])
def test_in_bf16_the_engine_is_as_close_to_fp32_as_the_stock_model_after_an_update(lora, device):
    # With every expert active, rounding cannot change the routing of either.
    policy = make_policy(WIDE_KIMI | MANY_ENDS | {"num_experts": 2}, lora, torch.bfloat16, device)
    sampler, before = Sampler(policy, max_batch=5), oracle(policy)
    policy.network(Batch.pack(sample(sampler), device)).logprobs.mean().backward()
    torch.optim.AdamW(policy.network.parameters(), lr=2e-3).step()

    rollouts = sample(sampler)
    with torch.no_grad():
        exact, peer = (
            stock_logprobs(oracle(policy, dtype), rollouts, PARAMS.temperature).numpy()
            for dtype in (torch.float32, torch.bfloat16)
        )
    peer_error = np.abs(peer - exact).mean()
    assert np.abs(np.concatenate([r.logprobs for r in rollouts]) - exact).mean() < 1.5 * peer_error
    assert errors(rollouts, before).mean() > 10 * peer_error


def test_recorded_experts_are_those_of_the_stock_router(device):
    policy = make_policy(TINY_KIMI | MANY_ENDS, device=device)
    stock, chosen = oracle(policy), []
    for layer in stock.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(lambda module, inputs, outputs: chosen.append(outputs[2]))
    for rollout in sample(Sampler(policy, max_batch=3)):
        chosen.clear()
        stock_logprobs(stock, [rollout])
        assert np.array_equal(np.sort(rollout.experts), torch.stack(chosen, dim=1).sort().values)


def test_each_prompt_is_prefilled_once_and_a_free_slot_is_refilled_at_once(monkeypatch):
    prefills, steps = spy_on(monkeypatch, "prefill"), spy_on(monkeypatch, "step")
    rollouts = sample(Sampler(make_policy(TINY_KIMI | MANY_ENDS), max_batch=3))

    assert [prefix.group.request for prefixes in prefills for prefix in prefixes] == REQUESTS
    last_start = max(number for number, step in enumerate(steps) if (step.ages == 0).any())
    assert all(len(step.slots) == 3 for step in steps[: last_start + 1])
    assert any((step.ages == 0).any() and (step.ages > 0).any() for step in steps)
    assert sum(len(step.slots) for step in steps) == sum(len(rollout.tokens) for rollout in rollouts)


@pytest.mark.parametrize("config", [TINY_KIMI, TINY_MISTRAL], ids=["engine", "generate"])
def test_samples_depend_on_the_seed_and_not_on_the_batch(config, device):
    policy = make_policy(config | MANY_ENDS, device=device)
    wide, narrow = ([r.tokens for r in sample(Sampler(policy, size))] for size in (13, 2))
    reseeded = [Request(request.prompt, request.samples, (999,)) for request in REQUESTS]
    assert wide == narrow
    assert len(set(map(tuple, wide))) == len(wide)
    assert wide != [rollout.tokens for rollout in sample(Sampler(policy), reseeded)]


@pytest.mark.parametrize("config", [TINY_KIMI, TINY_MISTRAL], ids=["engine", "generate"])
def test_a_diverged_model_is_named(config, device):
    policy = make_policy(config, device=device)
    policy.stock.model.layers[0].input_layernorm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="diverged"):
        sample(Sampler(policy), REQUESTS[:1])


def test_samples_wait_when_pages_run_short(monkeypatch):
    policy = make_policy(TINY_KIMI | MANY_ENDS)
    roomy = sample(Sampler(policy))
    # Just enough for the longest prompt and one sample.
    monkeypatch.setattr(
        "rlmath.rollout.engine.plan_capacity", lambda *_, **__: Capacity(running=8, waiting=3, pages=5)
    )
    cramped = sample(Sampler(policy))
    assert [rollout.tokens for rollout in cramped] == [rollout.tokens for rollout in roomy]
    assert errors(cramped, oracle(policy)).max() < TOLERANCE


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_parked_samples_continue_as_if_they_had_never_stopped(steps_ahead, device, monkeypatch):
    policy, params = make_policy(device=device), SamplingParams(140, PARAMS.temperature)
    roomy = sample(Sampler(policy), REQUESTS[:3], params)
    monkeypatch.setattr(
        "rlmath.rollout.engine.plan_capacity", lambda *_, **__: Capacity(8, 1, 9, host_pages=18)
    )
    resumed, sampler = spy_on(monkeypatch, "resume"), Sampler(policy)
    monkeypatch.setattr("rlmath.rollout.engine.steps_ahead", lambda device: steps_ahead)
    cramped = sample(sampler, REQUESTS[:3], params)
    assert resumed
    assert {rollout.stop_reason for rollout in cramped} == {"stop", "length"}
    assert [rollout.tokens for rollout in cramped] == [rollout.tokens for rollout in roomy]
    assert errors(cramped, oracle(policy)).max() < TOLERANCE


def test_the_cache_is_sized_from_free_memory():
    network, requests = make_policy(WIDE_KIMI).network, [Request([1] * 100, 8, (n,)) for n in range(32)]
    plans = {free: plan_capacity(network, requests, 1000, 512, free) for free in (2**28, 2**29, 2**40)}
    small, larger, ample = (plan.running for plan in plans.values())
    assert 1 <= small < larger < ample == 256
    for free, plan in plans.items():
        with torch.device("meta"):
            cache = Cache(network.memories, 1 + plan.running + plan.waiting, 1 + plan.pages, torch.empty)
        assert sum(tensor.nbytes for tensor in cache.tensors) < free
    with pytest.raises(UserError, match="cannot hold one rollout"):
        plan_capacity(network, requests, 1000, 512, 2**20)


def test_the_cache_is_released_without_waiting_for_the_collector(monkeypatch, device):
    caches, allocate = [], Cache.__init__
    monkeypatch.setattr(
        Cache, "__init__", lambda self, *a: (allocate(self, *a), caches.append(weakref.ref(self)))[1]
    )
    sampler = Sampler(make_policy(device=device))
    gc.disable()
    try:
        sample(sampler)
        assert caches and not any(cache() for cache in caches)
    finally:
        gc.enable()


@pytest.mark.gpu
def test_steps_replay_cuda_graphs_and_leave_no_memory_behind(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: (replays.append(1), replay(self))[1])
    steps = spy_on(monkeypatch, "step")
    sampler = Sampler(make_policy(TINY_KIMI | MANY_ENDS, device=torch.device("cuda")))
    sample(sampler)
    # The first step at each size of graph is eager.
    assert 0 < len(replays) == len(steps) - len({bucket(len(step.slots)) for step in steps})
    reserved = torch.cuda.memory_reserved()
    sample(sampler)
    assert torch.cuda.memory_reserved() <= reserved


def test_greedy_generate_ignores_the_checkpoint_s_own_sampling_settings():
    policy = make_policy(TINY_MISTRAL)
    policy.stock.generation_config.update(repetition_penalty=5.0, do_sample=True, top_k=2)
    policy.network.checkpoint_activations()
    for rollout in sample(Sampler(policy), REQUESTS[:2], SamplingParams(10, temperature=0)):
        assert stock_distributions(policy.stock, rollout).argmax(-1).tolist() == rollout.tokens
    assert policy.stock.generation_config.repetition_penalty == 5.0


def test_the_engine_s_first_tokens_follow_the_stock_distribution(device):
    policy, draws = make_policy(TINY_KIMI | {"initializer_range": 0.3}, device=device), 4000
    rollouts = sample(Sampler(policy), [Request([5, 6, 7], draws, (0,))], SamplingParams(1, top_k=20))
    best = stock_distributions(oracle(policy), rollouts[0])[0].detach().topk(20)
    counts = torch.tensor([rollout.tokens[0] for rollout in rollouts]).bincount(minlength=262)[best.indices]
    expected = draws * best.values.softmax(-1)
    assert counts.sum() == draws
    # Chi-squared with 19 degrees of freedom passes 44 one time in a thousand.
    assert ((counts - expected) ** 2 / expected).sum() < 44
