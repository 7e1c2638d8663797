"""A group of one process runs every collective, and must give the unsharded results to the last bit."""

from itertools import chain
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rlmath.errors import UserError
from rlmath.model.batch import Batch
from rlmath.model.loading.source import resolve_model
from rlmath.model.loading.weights import materialize
from rlmath.model.policy import load_policy, load_sharded_policy
from rlmath.parallel import peers
from rlmath.parallel.grid import make_grid
from rlmath.parallel.tensors import local
from rlmath.recipe.schema import LoraSpec, ModelSpec
from rlmath.rollout.interface import Request, SamplingParams
from rlmath.rollout.sampler import Sampler
from tests.helpers import CPU, TINY_KIMI, WIDE_KIMI, move_adapter, random_examples, random_tokens, release
from tests.model.families.configs import FAMILIES


@pytest.fixture
def group(device):
    dist.init_process_group(
        dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "experts",
    ["bf16", pytest.param("fp8", marks=pytest.mark.gpu), pytest.param("int4", marks=pytest.mark.gpu)],
)
def test_the_collectives_are_in_the_graph_and_change_no_result(experts, device, group, monkeypatch):
    source = resolve_model(ModelSpec(config=WIDE_KIMI, experts=experts))
    settings = source, None if experts == "bf16" else LoraSpec(rank=2), torch.bfloat16, device
    # The batch shrinks from 8 rows to 4, and in the end has a row that only pads it.
    requests = [Request(random_tokens(70, 0), 4, (0,), (3,) * 4), Request([5], 4, (1,), (12, 12, 12, 9))]
    calls = []

    def watched(collective):
        def call(result, rows, group):
            is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            calls.append((collective, len(rows), is_captured))
            collective(result, rows, group=group)

        return call

    gather, scatter = peers.all_gather, peers.reduce_scatter
    monkeypatch.setattr(peers, "all_gather", watched(gather))
    monkeypatch.setattr(peers, "reduce_scatter", watched(scatter))
    whole, sharded = (
        chain(*Sampler(load(*settings), max_batch=8).sample(requests, SamplingParams(12)))
        for load in (load_policy, load_sharded_policy)
    )

    for ours, theirs in zip(sharded, whole, strict=True):
        assert ours.tokens == theirs.tokens
        assert np.array_equal(ours.logprobs, theirs.logprobs) and np.array_equal(ours.experts, theirs.experts)
    for collective in (gather, scatter):
        # In each of three layers. On a GPU, a size's first step runs and is captured, and the rest replay it.
        expected = [False] * 3 + [True] * 3 if device.type == "cuda" else [False] * 3 * 6
        assert [captured for each, rows, captured in calls if (each, rows) == (collective, 4)] == expected


@pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)
def test_each_family_samples_and_learns_alike_when_it_is_sharded(config, device, group):
    results = []
    for load in (load_policy, load_sharded_policy):
        policy = load(resolve_model(ModelSpec(config=config)), None, torch.float32, device)
        (rollouts,) = Sampler(policy).sample([Request([5, 6, 7], 2, (0,))], SamplingParams(4))
        policy.network(Batch.pack(rollouts, device)).logprobs.sum().backward()
        gradients = {name: local(p.grad) for name, p in policy.network.named_parameters()}
        results.append(([rollout.logprobs for rollout in rollouts], gradients))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_peers_connect_as_the_model_loads_and_meet_on_the_host(device, monkeypatch):
    """A script's own group may have a backend for GPUs alone, which need not be called "nccl"."""
    backend = f"{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    with patch.object(peers, "reduce_scatter", wraps=peers.reduce_scatter) as scatter:
        try:
            own = make_grid(device, experts=4).peers
            assert scatter.call_args.kwargs == {"group": own.group}
            assert dist.get_backend(own.host_group) == "gloo" and own.most(3) == [3]
        finally:
            dist.destroy_process_group()


def test_running_out_of_memory_is_explained_before_the_peers_are_left_waiting(device, group):
    policy = load_sharded_policy(resolve_model(ModelSpec(config=WIDE_KIMI)), None, torch.bfloat16, device)
    with (
        patch("rlmath.model.experts.split.apply_held", side_effect=torch.OutOfMemoryError),
        pytest.raises(UserError, match=r"ran out of memory\. Lower rollout\.max_batch"),
    ):
        Sampler(policy).sample([Request([1, 2], 1, (0,))], SamplingParams(1))


def test_matrices_are_gathered_in_bf16_and_the_rest_stays_in_fp32(device, group):
    source = resolve_model(ModelSpec(config=WIDE_KIMI))
    network, seen = load_sharded_policy(source, None, torch.bfloat16, device).network, {}
    layer = network.model.layers[2]
    owners = {"head": network.lm_head, "query": layer.self_attn.q_proj, "router": layer.mlp.gate}
    layer.mlp.register_forward_hook(lambda *_: seen.update({k: v.weight.dtype for k, v in owners.items()}))
    network.model.embed_tokens.register_forward_hook(
        lambda _, __, output: seen.update(embedding=output.dtype)
    )
    network(Batch.pack(random_examples((3, 4)), device)).logprobs.sum().backward()
    assert {name for name, dtype in seen.items() if dtype == torch.float32} == {"router", "embedding"}
    assert seen["head"] == seen["query"] == torch.bfloat16
    assert {parameter.grad.dtype for parameter in network.parameters()} == {torch.float32}


def test_an_adapter_is_merged_in_fp32_and_a_sharded_base_is_not_widened_whole(device, group, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    release(TINY_KIMI, base)
    adapted = load_policy(resolve_model(ModelSpec(path=str(base))), LoraSpec(rank=2), torch.float32, CPU)
    move_adapter(adapted)
    adapted.save(adapter)
    expected = dict(adapted.adapter.merge_and_unload().named_parameters())
    for load, loaded_in in ((load_policy, torch.float32), (load_sharded_policy, torch.bfloat16)):
        with patch("rlmath.model.policy.materialize", wraps=materialize) as read:
            stock = load(resolve_model(ModelSpec(path=str(adapter))), None, torch.bfloat16, device).stock
        assert read.call_args.args[1] == loaded_in
        ours = {name: local(p).cpu() for name, p in stock.named_parameters() if p.requires_grad}
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-7)


@pytest.mark.gpu
def test_the_check_for_users_passes_on_a_gpu(monkeypatch):
    import check_sharding

    monkeypatch.delenv("ACCELERATE_USE_CPU")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert check_sharding.compare(check_sharding.SMALL, torch.bfloat16, prompts=2, new_tokens=32)
    finally:
        dist.destroy_process_group()
