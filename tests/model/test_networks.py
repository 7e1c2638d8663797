import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import KimiLinearConfig

from rlmath.kernels.packing import Packing
from rlmath.model.batch import Batch
from rlmath.model.cache import Cache, Prefill
from rlmath.model.copies import CastView, snapshot
from rlmath.model.loading.weights import skeleton
from rlmath.model.policy import make_network
from rlmath.model.recomputation import Kept, activations_that_fit, update_bytes
from rlmath.recipe.schema import LoraSpec
from tests.helpers import (
    CPU,
    EVERY_LINEAR,
    TINY_KIMI,
    TINY_MISTRAL,
    WIDE_KIMI,
    gradient_errors,
    make_policy,
    move_adapter,
    needs_triton,
    oracle,
    random_examples,
    relative_error,
    stock_distributions,
    stock_logprobs,
)
from tests.model.families.configs import LLAMA

EXAMPLES = random_examples((1, 1), (5, 70), (2, 3), (20, 9))
VARIANTS = {
    "kimi": TINY_KIMI,
    "grouped-routing": TINY_KIMI | {"num_experts": 8, "num_expert_group": 4, "topk_group": 2},
    "low-rank-queries": TINY_KIMI | {"q_lora_rank": 8, "moe_renormalize": False, "attention_bias": True},
    "mistral": TINY_MISTRAL,
}


@pytest.mark.parametrize(
    ("variant", "lora", "checkpointing"),
    [
        *[(variant, None, False) for variant in VARIANTS],
        ("kimi", LoraSpec(rank=4, targets=EVERY_LINEAR), True),
        ("mistral", LoraSpec(rank=4), True),
    ],
)
def test_packed_logprobs_and_gradients_match_the_stock_model(variant, lora, checkpointing, device):
    policy = make_policy(VARIANTS[variant], lora, device=device)
    move_adapter(policy)
    stock = oracle(policy)
    if checkpointing:
        policy.network.checkpoint_activations()

    scores = policy.network(Batch.pack(EXAMPLES, device), 0.8)
    expected = stock_logprobs(stock, EXAMPLES, 0.8)
    upstream = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    scores.logprobs.backward(upstream.to(device))
    expected.backward(upstream)

    assert (scores.logprobs.cpu() - expected).abs().max() < 1e-4
    assert {name: e for name, e in gradient_errors(policy, stock).items() if not e < 1e-3} == {}


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the kernels for real")
def test_gradients_match_the_stock_model_through_the_triton_kernels(monkeypatch):
    for kernel in ("rms_norm", "forget_gate", "short_conv", "swiglu", "dense_swiglu", "pairs"):
        monkeypatch.setattr(f"rlmath.kernels.{kernel}.use_triton", lambda device: True)
    policy, examples = make_policy(), random_examples((2, 3), (3, 1))
    stock = oracle(policy)
    policy.network.checkpoint_activations()
    policy.network(Batch.pack(examples, CPU)).logprobs.sum().backward()
    stock_logprobs(stock, examples).sum().backward()
    assert {name: e for name, e in gradient_errors(policy, stock).items() if not e < 1e-3} == {}


@pytest.mark.parametrize("kept", [Kept(1, 0), Kept(9, 1)])
def test_what_is_kept_for_the_backward_pass_changes_no_gradient(kept, monkeypatch):
    policy = make_policy(lora=LoraSpec(rank=4, targets=["q_proj", "v_proj", "b_proj", "up_proj"]))
    move_adapter(policy)
    stock = oracle(policy)
    monkeypatch.setattr("rlmath.model.decoder.activations_that_fit", lambda *_: kept)
    policy.network(Batch.pack(EXAMPLES, CPU)).logprobs.sum().backward()
    stock_logprobs(stock, EXAMPLES).sum().backward()
    assert {name: e for name, e in gradient_errors(policy, stock).items() if not e < 1e-3} == {}


def test_every_logit_and_the_entropy_match_the_stock_model():
    policy = make_policy()
    (example,) = random_examples((12, 1))
    every_next_token = [example._replace(tokens=[token]) for token in range(policy.stock.config.vocab_size)]
    scores = policy.network(Batch.pack(every_next_token, CPU))
    expected = stock_distributions(policy.stock, example)[0]
    assert (scores.logprobs - expected).abs().max() < 1e-5
    assert (scores.entropy + (expected.exp() * expected).sum()).abs().max() < 1e-5


def test_packed_rows_equal_the_rows_run_alone(device):
    network = make_policy(device=device).network
    alone = torch.cat([network(Batch.pack([example], device)).logprobs for example in EXAMPLES])
    assert (network(Batch.pack(EXAMPLES, device)).logprobs - alone).abs().max() < 1e-5


@pytest.mark.gpu
def test_in_bf16_a_row_does_not_depend_on_its_neighbours():
    device = torch.device("cuda")
    network = make_policy(WIDE_KIMI, dtype=torch.bfloat16, device=device).network
    first, second = random_examples((20, 50), (2, 30))
    other = first._replace(prompt=first.prompt[::-1], tokens=first.tokens[::-1])
    one, two = (network(Batch.pack([neighbour, second], device)).logprobs for neighbour in (first, other))
    assert torch.equal(one[50:], two[50:])


def test_bf16_is_as_close_to_fp32_as_the_stock_model_in_bf16(device):
    # With every expert active, rounding cannot change the routing of either.
    policy = make_policy(WIDE_KIMI | {"num_experts": 2}, dtype=torch.bfloat16, device=device)
    exact, peer = oracle(policy), oracle(policy, torch.bfloat16)
    ours = policy.network(Batch.pack(EXAMPLES, device)).logprobs
    expected, theirs = stock_logprobs(exact, EXAMPLES), stock_logprobs(peer, EXAMPLES)
    for logprobs in (ours, expected, theirs):
        logprobs.sum().backward()

    def gradients(model):
        return torch.cat([p.grad.flatten().float().cpu() for p in model.parameters()])

    assert (ours.cpu() - expected).abs().mean() < 1.5 * (theirs - expected).abs().mean()
    wanted = gradients(exact)
    assert relative_error(gradients(policy.stock), wanted) < 1.5 * relative_error(gradients(peer), wanted)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_replayed_experts_override_the_router(checkpointing):
    policy = make_policy()
    (example,) = random_examples((6, 10))
    stock, inputs = oracle(policy), torch.tensor(example.prompt + example.tokens[:-1])
    where = Prefill(Cache(policy.network.memories, 1, 1, torch.empty), torch.tensor([0]), torch.arange(15))
    with torch.no_grad():
        experts = policy.network.prefill(inputs, Packing([15], CPU), where).numpy()
    # The bias steers only the choice, so replaying the old choice must undo any change to it.
    for layer in policy.stock.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias[:2] += 10
    if checkpointing:
        policy.network.checkpoint_activations()

    expected = stock_logprobs(stock, [example])
    replayed = policy.network(Batch.pack([example._replace(experts=experts)], CPU)).logprobs
    replayed.sum().backward()
    expected.sum().backward()

    assert (policy.network(Batch.pack([example], CPU)).logprobs - expected).abs().max() > 1e-2
    assert (replayed - expected).abs().max() < 1e-5
    assert all(error < 1e-3 for error in gradient_errors(policy, stock).values())


def test_a_saturated_forget_gate_has_finite_gradients():
    policy = make_policy()
    policy.stock.model.layers[0].self_attn.forget_gate.dt_bias.data[::2] = 100
    policy.network(Batch.pack(EXAMPLES, CPU)).logprobs.sum().backward()
    assert all(p.grad.isfinite().all() for p in policy.network.parameters())


def test_the_network_holds_the_stock_parameters_under_their_names():
    policy = make_policy(lora=LoraSpec())
    ours, theirs = (model.state_dict(keep_vars=True) for model in (policy.network, policy.stock))
    assert {name: id(tensor) for name, tensor in ours.items()} == {name: id(t) for name, t in theirs.items()}


def test_views_copy_only_what_trains():
    network = make_policy(lora=LoraSpec(), dtype=torch.bfloat16).network
    trained = {name for name, p in network.named_parameters() if p.requires_grad}
    for view in (snapshot(network), CastView(network).network):
        pairs = zip(network.named_parameters(), view.parameters(), strict=True)
        assert {name for (name, p), other in pairs if p.data_ptr() != other.data_ptr()} == trained


def test_layers_are_recomputed_only_as_memory_demands(monkeypatch):
    frozen = make_network(skeleton(KimiLinearConfig()).requires_grad_(False), torch.bfloat16)
    monkeypatch.setattr(type(frozen), "device", torch.device("cuda"))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (45 * 2**30, None))
    few, many, too_many = (activations_that_fit(frozen, tokens) for tokens in (1000, 16_000, 200_000))
    assert (few, too_many) == ((27, 27), (0, 0))
    # An H200 measured 171 KB for a token in a layer's two blocks.
    assert 20 * 2**30 < sum(many) / 2 * 16_000 * 171_000 < 45 * 2**30


class PeakMemory(TorchDispatchMode):
    def __init__(self, network):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(p.untyped_storage() for p in network.parameters()), 0
        self.before = self.held()

    def held(self):
        return sum(storage.nbytes() for storage in self.live)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, self.held() - self.before)
        return result


def test_a_later_micro_batch_fits_in_the_room_of_an_update_that_trains_a_large_head():
    network = make_policy(LLAMA | {"vocab_size": 8192}).network
    network.checkpoint_activations()
    batch = Batch.pack(random_examples((1, 2)), CPU)
    with PeakMemory(network) as memory:
        for _ in range(2):
            network(batch).logprobs.sum().backward()
    assert memory.peak < update_bytes(network, len(batch.inputs), None).room < 2 * memory.peak
