"""Every family against its untouched Transformers model."""

import json
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rlmath.model.batch import Batch
from rlmath.model.cache import Cache, Rows
from rlmath.model.decoder import Decoder
from rlmath.model.experts import matrices, routed_experts
from rlmath.model.experts.format import STACKS
from rlmath.model.families import FAMILIES as REGISTERED
from rlmath.model.families import family_of
from rlmath.model.layers.projection import Projection
from rlmath.model.loading.configs import announce_generate
from rlmath.model.loading.source import resolve_model
from rlmath.model.policy import checked_skeleton, load_policy
from rlmath.planning.cards import CARDS
from rlmath.planning.plan import make_plan
from rlmath.recipe.schema import LoraSpec, ModelSpec
from rlmath.rollout.interface import Request, SamplingParams
from rlmath.rollout.runner import Decoding
from rlmath.rollout.sampler import Sampler
from rlmath.train import train
from tests.helpers import (
    CPU,
    gradient_errors,
    make_policy,
    move_adapter,
    needs_triton,
    oracle,
    random_examples,
    random_tokens,
    stock_logprobs,
)
from tests.model.families.configs import FAMILIES, LING, LLAMA, QWEN35, QWEN35_MOE, WITH_EXPERTS
from tests.runs import LORA, PPO, STREAMING, metrics, weights, write_recipe

EXAMPLES = random_examples((1, 1), (5, 70), (9, 3))
# One prompt has nothing to prefill, and one's rollouts cross a page's edge.
REQUESTS = [Request(random_tokens(n, n), samples, (n,)) for n, samples in [(1, 1), (60, 2), (7, 2)]]
every_family = pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)


def skeleton_of(config, lora=None):
    return checked_skeleton(resolve_model(ModelSpec(config=config)), lora)


def policy_of(config, is_lora=False, **options):
    """Biases start at zero, which would hide a mistake. LoRA is on every layer that can take it."""
    layers = {
        name.rpartition(".")[2] for name, m in skeleton_of(config).named_modules() if type(m) is nn.Linear
    }
    policy = make_policy(
        config, LoraSpec(rank=2, targets=sorted(layers - {"lm_head"})) if is_lora else None, **options
    )
    move_adapter(policy)
    for name, parameter in policy.stock.named_parameters():
        if name.endswith(".bias"):
            parameter.data += torch.linspace(-0.2, 0.2, len(parameter)).to(parameter)
    return policy


def sample(policy, requests=REQUESTS, tokens=10):
    return [
        r for group in Sampler(policy, max_batch=3).sample(requests, SamplingParams(tokens)) for r in group
    ]


@torch.no_grad()
def sampling_errors(rollouts, model):
    return np.abs(np.concatenate([r.logprobs for r in rollouts]) - stock_logprobs(model, rollouts).numpy())


def test_the_suite_covers_every_family():
    assert {family_of(skeleton_of(config).config) for config in FAMILIES.values()} == set(REGISTERED)


@every_family
@pytest.mark.parametrize("is_lora", [False, True], ids=["full", "lora"])
def test_the_learner_and_the_engine_match_the_stock_model(config, is_lora, device):
    policy = policy_of(config, is_lora, device=device)
    stock = oracle(policy)
    assert isinstance(policy.network, Decoder)
    ours, theirs = (model.state_dict(keep_vars=True) for model in (policy.network, policy.stock))
    assert {name: id(tensor) for name, tensor in ours.items()} == {name: id(t) for name, t in theirs.items()}

    rollouts = sample(policy)
    assert sampling_errors(rollouts, stock).max() < 1e-4
    replayed = policy.network(Batch.pack(rollouts, device)).logprobs.detach().cpu().numpy()
    assert np.abs(replayed - np.concatenate([r.logprobs for r in rollouts])).max() < 1e-4

    logprobs, expected = (
        policy.network(Batch.pack(EXAMPLES, device)).logprobs,
        stock_logprobs(stock, EXAMPLES),
    )
    logprobs.sum().backward()
    expected.sum().backward()
    assert (logprobs.cpu() - expected).abs().max() < 1e-4
    assert {name: e for name, e in gradient_errors(policy, stock).items() if not e < 1e-3} == {}


@pytest.mark.parametrize("config", WITH_EXPERTS.values(), ids=WITH_EXPERTS)
def test_the_learner_replays_the_engine_s_experts_though_the_router_now_prefers_others(config):
    policy = policy_of(config)
    (rollout,) = sample(policy, [Request(random_tokens(6, 0), 1, (0,))])
    for layer in policy.network.model.layers:
        if layer.is_sparse:
            layer.mlp.gate.weight.data.neg_()
    stock, recorded = oracle(policy), iter(torch.from_numpy(rollout.experts).long().unbind(1))
    with torch.no_grad():
        free = stock_logprobs(stock, [rollout])

    class Steered(TorchFunctionMode):
        """Only the stock routers' last choice, that of the experts, is replaced."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.topk and args[0].shape[-1] == stock.config.num_experts:
                return args[0].gather(1, chosen := next(recorded)), chosen
            return function(*args, **kwargs or {})

    with Steered():
        expected = stock_logprobs(stock, [rollout])
    replayed = policy.network(Batch.pack([rollout], CPU)).logprobs
    replayed.sum().backward()
    expected.sum().backward()
    assert (replayed - expected).abs().max() < 1e-4 < 1e-2 < (free - expected).abs().max()
    assert {name: e for name, e in gradient_errors(policy, stock).items() if not e < 1e-3} == {}


without_routing = pytest.mark.parametrize(
    "config", [LLAMA, QWEN35, LING | {"first_k_dense_replace": 3}], ids=["llama", "qwen3_5", "ling"]
)


@without_routing
def test_in_bf16_the_gradients_are_as_close_to_fp32_as_the_stock_model_s(config, device):
    """Each parameter counts alike, so that a small one's gradient cannot be wrong unseen."""
    # With larger weights, rounding alone moves the stock model's gradients by a fifth.
    policy = policy_of(config | {"initializer_range": 0.02}, dtype=torch.bfloat16, device=device)
    exact, peer = oracle(policy), replace(policy, stock=oracle(policy, torch.bfloat16))
    policy.network(Batch.pack(EXAMPLES, device)).logprobs.sum().backward()
    for model in (exact, peer.stock):
        stock_logprobs(model, EXAMPLES).sum().backward()
    ours, theirs = (fmean(gradient_errors(each, exact).values()) for each in (policy, peer))
    assert ours < 1.5 * theirs < 0.1


@without_routing
def test_in_bf16_the_engine_and_the_learner_are_as_close_to_fp32_as_the_stock_model(config, device):
    policy = policy_of(config, dtype=torch.bfloat16, device=device)
    rollouts = sample(policy, tokens=40)
    with torch.no_grad():
        exact, peer = (
            stock_logprobs(oracle(policy, dtype), rollouts) for dtype in (torch.float32, torch.bfloat16)
        )
        learner = policy.network(Batch.pack(rollouts, device)).logprobs.cpu()
    engine = torch.from_numpy(np.concatenate([r.logprobs for r in rollouts]))
    assert max((ours - exact).abs().mean() for ours in (engine, learner)) < 1.5 * (peer - exact).abs().mean()


@pytest.mark.parametrize("config", [LLAMA, QWEN35, LING], ids=["llama", "qwen3_5", "ling"])
def test_decoding_makes_no_copy_of_large_matrices(config, monkeypatch):
    monkeypatch.setattr("rlmath.model.layers.projection.MOST_FUSED_WEIGHTS", 0)
    policy = policy_of(config, is_lora=True)
    read, make_weights = [], Projection.__init__
    monkeypatch.setattr(
        Projection, "__init__", lambda self, *a: (make_weights(self, *a), read.append(self.weight))[0]
    )
    Decoding(policy.network)
    assert read and {w.data_ptr() for w in read} <= {p.data_ptr() for p in policy.stock.parameters()}
    assert sampling_errors(sample(policy, REQUESTS[2:], 3), policy.stock).max() < 1e-4


@every_family
@torch.no_grad()
def test_a_refreshed_step_follows_every_weight(config):
    network = policy_of(config).network
    zero, decoding = torch.zeros(1, dtype=torch.long), Decoding(network)

    def second_logits(step):
        cache = Cache(network.memories, 1, 1, partial(torch.empty, device=network.device))
        cache.clear_slot(0)
        for at in (zero, zero + 1):
            logits, _ = step(at + 5, cache, Rows(zero, at, at, at + 1, at, zero[None].int()))
        return logits

    for parameter in network.parameters():
        parameter += torch.linspace(-0.1, 0.1, parameter.numel()).view_as(parameter)
    decoding.fused.refresh()
    assert torch.equal(second_logits(decoding.step), second_logits(Decoding(network).step))


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the kernels for real")
@pytest.mark.parametrize("config", [QWEN35_MOE, LING], ids=["qwen3_5_moe", "ling"])
def test_decoding_matches_the_stock_model_through_the_triton_kernels(config, monkeypatch):
    kernels = "kda_step gqa_heads gqa_step mla_step rotation experts_step dense_swiglu add_norm"
    for kernel in [*kernels.split(), "drawing"]:
        monkeypatch.setattr(f"rlmath.kernels.{kernel}.use_triton", lambda device: True)
    policy = policy_of(config | {"num_hidden_layers": 2, "layer_types": config["layer_types"][:2]})
    assert (
        sampling_errors(sample(policy, [Request(random_tokens(5, 0), 1, (0,))], 4), policy.stock).max() < 1e-4
    )


@pytest.mark.parametrize("config", WITH_EXPERTS.values(), ids=WITH_EXPERTS)
@pytest.mark.parametrize("experts", ["fp8", "int4"])
def test_packed_experts_compute_as_the_stock_model_with_their_rounded_weights(config, experts):
    whole, packed = (
        load_policy(
            resolve_model(ModelSpec(config=config, experts=name)), LoraSpec(rank=2), torch.float32, CPU
        )
        for name in ("bf16", experts)
    )
    for policy in (whole, packed):
        move_adapter(policy)
    for name, module in routed_experts(packed.stock).items():
        for stack, stored in zip(STACKS, matrices(module), strict=True):
            whole.stock.get_parameter(f"{name}.{stack}").data = stored.widened(torch.float32)
    assert sampling_errors(sample(packed, REQUESTS[2:]), whole.stock).max() < 1e-4
    packed.network(Batch.pack(EXAMPLES, CPU)).logprobs.sum().backward()
    stock_logprobs(whole.stock, EXAMPLES).sum().backward()
    assert {name: e for name, e in gradient_errors(packed, whole.stock).items() if not e < 1e-3} == {}


@pytest.mark.parametrize(
    ("config", "published", "read", "expected"),
    [
        (
            FAMILIES["qwen2"],
            {"rope_theta": 500},
            "rope_parameters",
            {"rope_theta": 500, "rope_type": "default"},
        ),
        (LING, {"kda_lower_bound": -4}, "kda_lower_bound", -4.0),
        (
            {key: value for key, value in QWEN35.items() if key != "layer_types"},
            {"full_attention_interval": 3},
            "layer_types",
            ["linear_attention", "linear_attention", "full_attention"],
        ),
    ],
)
def test_a_recipe_may_spell_a_config_as_its_makers_do(config, published, read, expected):
    assert getattr(resolve_model(ModelSpec(config=config | published)).config, read) == expected


@every_family
def test_default_lora_targets_reach_every_mixer(config):
    layers = skeleton_of(config, LoraSpec()).model.layers
    assert all(
        any("lora_A" in name and ".mlp." not in name for name, _ in layer.named_parameters())
        for layer in layers
    )


@pytest.mark.parametrize(
    ("config", "option"),
    [
        (
            FAMILIES["qwen2"] | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            "sliding windows",
        ),
        (LLAMA | {"hidden_act": "gelu"}, "the activation gelu"),
        (LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rotary positions"),
        (QWEN35 | {"linear_value_head_dim": 16}, "keys and values differ in width"),
        (LING | {"expert_swiglu_limit_list": [0, 0, 0.1]}, "limits on SwiGLU"),
    ],
    ids=["window", "gelu", "dynamic", "widths", "limits"],
)
def test_an_option_that_is_not_implemented_goes_to_generate_with_a_notice(config, option, caplog):
    announce_generate.cache_clear()
    policy = make_policy(config)
    assert not isinstance(policy.network, Decoder)
    assert f"{option}, so this model samples through generate()" in caplog.text
    assert sampling_errors(sample(policy, REQUESTS[2:], 6), policy.stock).max() < 1e-4


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        *(pytest.param(config, PPO, id=f"{name}-ppo") for name, config in FAMILIES.items()),
        pytest.param(QWEN35_MOE, [*PPO, LORA, "model.experts=int4"], id="qwen3_5_moe-lora-ppo-int4"),
        pytest.param(LING, [LORA, "model.experts=fp8"], id="ling-lora-fp8"),
    ],
)
def test_a_streaming_run_is_planned_trains_and_resumes_to_the_same_bits(
    config, overrides, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    recipe = write_recipe(tmp_path)
    model = f"model.config={json.dumps(config | {'eos_token_id': list(range(30))})}"
    settings = [model, *overrides, *STREAMING, "eval.benchmarks=[]", "steps=3"]
    plan = make_plan(recipe, settings, CARDS["l40s"], 1)
    assert plan.times and plan.fits

    run = train(recipe, settings)
    whole, rows = weights(run), metrics(run, timings=False)
    assert rows[1]["logprob_gap/max"] < 1e-4 and rows[-1]["grad_norm"] > 0
    assert max(row["lag/max"] for row in rows[1:]) > 0
    (run / "checkpoints/step-3").rename("last")
    assert metrics(train(recipe, settings), timings=False) == rows
    torch.testing.assert_close(weights(run), whole, rtol=0, atol=0)
