"""An engine that outlives updates. The oracle is the stock model, decoding with its own cache."""

import copy
import math
from contextlib import closing

import numpy as np
import pytest
import torch

from rlmath.model.batch import Batch
from rlmath.recipe.schema import LoraSpec
from rlmath.rollout.interface import Group, Request, Reserve, SamplingParams
from rlmath.rollout.parking import Parking
from rlmath.rollout.sampler import Sampler
from tests.helpers import (
    EVERY_LINEAR,
    TINY_KIMI,
    TINY_MISTRAL,
    make_policy,
    oracle,
    random_tokens,
    stock_logprobs,
)
from tests.model.families.configs import LLAMA

PARAMS, NO_RESERVE = SamplingParams(12), Reserve(0, 0)
REQUESTS = [
    Request(random_tokens(length, length), len(limits), (length,), limits)
    for length, limits in [(60, (12, 3)), (1, (7, 12, 9)), (5, (4, 4)), (64, (12, 1))]
]
NO_ENDS = {"eos_token_id": [261]}


@torch.no_grad()
def update(policy, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in policy.network.parameters():
        if parameter.requires_grad:
            parameter += 0.02 * torch.randn(parameter.shape, generator=generator).to(parameter)


@torch.no_grad()
def logprobs_across_updates(models, rollout):
    """The prompt is read by the weights of the first token, and each later token by those of the next."""
    cache, fed, logprobs = None, rollout.prompt, []
    for token, version in zip(rollout.tokens, rollout.versions, strict=True):
        output = models[version](torch.tensor([fed]), past_key_values=cache, use_cache=True)
        cache, fed = output.past_key_values, [token]
        logprobs.append(output.logits[0, -1].log_softmax(-1)[token].item())
    return np.array(logprobs)


def sample_across_updates(policy, room=0):
    groups, models, finished = [Group(request) for request in REQUESTS], [oracle(policy)], []
    with closing(Sampler(policy, max_batch=3).open(PARAMS, REQUESTS, NO_RESERVE)) as engine:
        engine.submit(groups)
        while engine.is_busy:
            for _ in range(4):
                finished += engine.step()
            engine.pause(room)
            update(policy, len(models))
            models.append(oracle(policy))
            engine.version += 1
            engine.resume()
    assert sorted(map(id, finished)) == sorted(map(id, groups))
    return groups, models


@pytest.mark.parametrize("steps_ahead", [0, 1])
@pytest.mark.parametrize("lora", [None, LoraSpec(rank=4, targets=EVERY_LINEAR)], ids=["full", "lora"])
def test_rollouts_keep_their_cache_and_go_on_under_the_new_weights(lora, steps_ahead, device, monkeypatch):
    monkeypatch.setattr("rlmath.rollout.engine.steps_ahead", lambda device: steps_ahead)
    groups, models = sample_across_updates(make_policy(TINY_KIMI | NO_ENDS, lora, device=device))
    rollouts = [rollout for group in groups for rollout in group.in_order()]
    assert [len(rollout.tokens) for rollout in rollouts] == [limit for r in REQUESTS for limit in r.limits]
    assert max(len(set(rollout.versions)) for rollout in rollouts) >= 3
    # Some samples start a version later than their group did, and must not inherit its prefill.
    assert any(r.versions[0] > group.first_version for group in groups for r in group.in_order())
    for rollout in rollouts:
        assert np.abs(rollout.logprobs - logprobs_across_updates(models, rollout)).max() < 1e-4


def test_a_cache_that_waits_in_host_memory_comes_back_unchanged(device, monkeypatch):
    resident, _ = sample_across_updates(make_policy(TINY_KIMI | NO_ENDS, device=device))
    monkeypatch.setattr("rlmath.rollout.engine.host_memory", lambda device: 2**30)
    monkeypatch.setattr("rlmath.rollout.parking.CHUNK_BYTES", 1000)
    monkeypatch.setattr("rlmath.model.cache.STACK_BYTES", 1000)
    policy = make_policy(TINY_KIMI | NO_ENDS, device=device)
    with closing(Sampler(policy).open(PARAMS, REQUESTS, NO_RESERVE)) as engine:
        engine.pause(0)
        assert not engine.runner.parking.parked
        engine.pause(math.inf)
        assert len(engine.runner.parking.parked) == len(engine.runner.cache.tensors) == 9

    parked, _ = sample_across_updates(policy, room=math.inf)
    for ours, expected in zip(parked, resident, strict=True):
        for one, other in zip(ours.in_order(), expected.in_order(), strict=True):
            assert one.tokens == other.tokens and np.array_equal(one.logprobs, other.logprobs)


@pytest.mark.parametrize("host_mib", [1, 8, 20])
def test_an_update_gets_its_room_though_the_host_cannot_take_the_whole_cache(host_mib, monkeypatch):
    total, needs, tensors = 2**26, Reserve(0, 20 * 2**20), []

    def free(device):
        return total - sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    monkeypatch.setattr("rlmath.model.cache.STACK_BYTES", 1000)
    for module in ("engine", "parking"):
        monkeypatch.setattr(f"rlmath.rollout.{module}.free_memory", free)
    monkeypatch.setattr("rlmath.rollout.engine.host_memory", lambda device: host_mib * 2**20)
    sampler = Sampler(make_policy(LLAMA | {"num_hidden_layers": 5}))
    with closing(sampler.open(SamplingParams(4000), [Request([1], 64, (0,))], needs)) as engine:
        tensors += engine.runner.cache.tensors
        assert free(None) < total / 2
        engine.pause(needs.passing)
        assert free(None) >= needs.passing


@pytest.mark.gpu
def test_parking_frees_the_gpu_s_memory_and_brings_a_tensor_back_to_its_address():
    parking = Parking(torch.device("cuda"), 2**30)
    tensor = parking.empty((2**14, 2**12), torch.float32).normal_()
    address, contents = tensor.data_ptr(), tensor.cpu()
    parking.park(math.inf)
    assert not is_mapped(address)
    squatter = torch.zeros_like(tensor)
    parking.restore()
    assert tensor.data_ptr() == address and torch.equal(tensor.cpu(), contents) and not squatter.any()
    view = tensor[1:]
    del parking, tensor
    assert is_mapped(address)
    del view
    assert not is_mapped(address)


def is_mapped(address):
    from cuda.bindings import driver

    status, mapped = driver.cuPointerGetAttribute(
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MAPPED, address
    )
    return status == driver.CUresult.CUDA_SUCCESS and bool(mapped)


def test_only_a_large_update_is_given_more_room_than_it_needs():
    reserve = Reserve(0, passing=10, ample=30, ample_from_tokens=100)
    assert [reserve.room_for(tokens) for tokens in (0, 99, 100)] == [10, 10, 30]


@pytest.mark.gpu
@pytest.mark.parametrize("room", [0, math.inf])
def test_graphs_are_captured_once_and_see_each_update(room, monkeypatch):
    captured, begin = [], torch.cuda.CUDAGraph.capture_begin
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "capture_begin", lambda *a, **k: (captured.append(1), begin(*a, **k))[1]
    )
    _, models = sample_across_updates(make_policy(TINY_KIMI | NO_ENDS, device=torch.device("cuda")), room)
    assert 1 <= len(captured) <= 3 < len(models)


def test_another_engine_continues_from_the_tokens_with_their_experts(device):
    policy = make_policy(TINY_KIMI | NO_ENDS, device=device)
    sampler, groups = Sampler(policy, max_batch=4), [Group(request) for request in REQUESTS]
    with closing(sampler.open(PARAMS, REQUESTS, NO_RESERVE)) as engine:
        engine.submit(groups)
        for _ in range(6):
            engine.step()
        engine.transcribe()
    halves = [dict(group.rollouts) for group in groups]
    assert sum(rollout.stop_reason is None for half in halves for rollout in half.values()) == 4

    def finish():
        copies = copy.deepcopy(groups)
        with closing(sampler.open(PARAMS, REQUESTS, NO_RESERVE)) as engine:
            engine.version = 1
            engine.submit(copies)
            while engine.is_busy:
                engine.step()
        return [group.in_order() for group in copies]

    def tokens(results):
        return [[rollout.tokens for rollout in group] for group in results]

    assert tokens(finish()) == tokens(sampler.sample(REQUESTS, PARAMS))

    update(policy, 0)
    for half, group in zip(halves, finish(), strict=True):
        for index, begun in half.items():
            whole, had = group[index], len(begun.tokens)
            assert whole.tokens[:had] == begun.tokens and np.array_equal(whole.logprobs[:had], begun.logprobs)
            assert np.array_equal(whole.experts[: len(begun.experts)], begun.experts)
            assert whole.versions.tolist() == [0] * had + [1] * (len(whole.tokens) - had)
            replayed = policy.network(Batch.pack([whole], device)).logprobs.detach().cpu().numpy()
            assert np.allclose(whole.logprobs[had:], replayed[had:], rtol=0, atol=1e-4)


def test_generate_marks_versions_and_honours_limits():
    policy = make_policy(TINY_MISTRAL | NO_ENDS)
    groups = [Group(request) for request in REQUESTS]
    Sampler(policy, 4).finish(groups, PARAMS, version=3)
    rollouts = [rollout for group in groups for rollout in group.in_order()]
    assert [r.versions.tolist() for r in rollouts] == [
        [3] * n for request in REQUESTS for n in request.limits
    ]
    expected = stock_logprobs(policy.stock, rollouts).detach().numpy()
    assert np.abs(np.concatenate([rollout.logprobs for rollout in rollouts]) - expected).max() < 1e-4
