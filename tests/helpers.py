"""Tiny models, and the stock Transformers model as their oracle."""

import copy
import hashlib
import importlib.util
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from rlmath.model.loading.released import write_released
from rlmath.model.loading.source import resolve_model
from rlmath.model.policy import load_policy
from rlmath.prompting.format import PromptFormat
from rlmath.recipe.schema import ModelSpec

CPU = torch.device("cpu")
# Where a Triton kernel runs: for real if it can, and otherwise under the interpreter.
KERNEL_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
# The interpreter has no bf16 arithmetic.
KERNEL_DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]

TINY_KIMI = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "linear_num_heads": 2,
    "linear_head_dim": 16,
    "num_attention_heads": 2,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "num_experts": 6,
    "num_experts_per_token": 2,
    "moe_intermediate_size": 24,
    "initializer_range": 0.1,
}
# The released head sizes, which the GPU's training kernels are built for.
WIDE_KIMI = TINY_KIMI | {
    "hidden_size": 128,
    "intermediate_size": 128,
    "linear_num_heads": 4,
    "linear_head_dim": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 64,
    "initializer_range": 0.05,
}
# Of no family, so it runs through Transformers.
TINY_MISTRAL = {
    "model_type": "mistral",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
}
EVERY_LINEAR = [
    *["q_proj", "k_proj", "v_proj", "o_proj", "b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj"],
    *["kv_a_proj_with_mqa", "kv_b_proj", "gate_proj", "up_proj", "down_proj"],
]


class Example(NamedTuple):
    prompt: list
    tokens: list
    experts: object = None


def make_policy(config=TINY_KIMI, lora=None, dtype=torch.float32, device=CPU, plain=False):
    """Unless `plain`, norms and router biases are moved off the values that would hide a mistake."""
    source = resolve_model(ModelSpec(config=config)).prompted_with(PromptFormat(instruction=""))
    policy = load_policy(source, lora, dtype, device)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in policy.stock.state_dict().items():
        if not plain and ("norm" in name or "correction_bias" in name):
            tensor += 0.1 * torch.randn(tensor.shape, generator=generator).to(tensor)
    return policy


def release(config, folder):
    """In bf16, as its makers would. Returns its number of parameters."""
    policy = make_policy(config, plain=True)
    Path(folder).mkdir()
    write_released(policy.stock, policy.source.family.layout, Path(folder))
    policy.source.tokenizer.save_pretrained(folder)
    return policy.stock.num_parameters()


def move_adapter(policy):
    generator = torch.Generator().manual_seed(2)
    for name, parameter in policy.stock.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=generator))


def random_tokens(length, seed):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def random_examples(*lengths):
    """Takes (prompt, completion) lengths."""
    return [Example(random_tokens(p, 2 * n), random_tokens(c, 2 * n + 1)) for n, (p, c) in enumerate(lengths)]


def oracle(policy, dtype=torch.float32):
    """The stock model on the CPU, where it runs none of the kernels that we do."""
    return copy.deepcopy(policy.stock).to(CPU, dtype)


def stock_distributions(model, example, temperature=1.0):
    logits = model(torch.tensor([example.prompt + example.tokens[:-1]]), use_cache=False).logits
    return (logits[0, len(example.prompt) - 1 :].float() / temperature).log_softmax(-1)


def stock_logprobs(model, examples, temperature=1.0):
    """Each example alone, through the stock forward pass."""
    return torch.cat(
        [stock_distributions(model, e, temperature)[range(len(e.tokens)), e.tokens] for e in examples]
    )


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()


def gradient_errors(policy, stock):
    trained = [(name, p) for name, p in policy.stock.named_parameters() if p.requires_grad]
    assert trained
    return {name: relative_error(p.grad, stock.get_parameter(name).grad) for name, p in trained}


def kernel_tolerance(dtype):
    """Relative. Rounding a result to bf16 alone costs up to 2**-9 of each entry."""
    return 1e-5 if dtype == torch.float32 else 6e-3


def cache_offline(folder, hub_id, tmp_path, monkeypatch):
    """Puts a folder's files in a hub cache as a download does, goes offline, and returns the snapshot."""
    repository = tmp_path / "cache" / f"models--{hub_id.replace('/', '--')}"
    snapshot = repository / "snapshots" / ("a" * 40)
    for part in (snapshot, repository / "refs", repository / "blobs"):
        part.mkdir(parents=True)
    (repository / "refs/main").write_text(snapshot.name)
    for file in folder.iterdir():
        blob = hashlib.sha256(file.read_bytes()).hexdigest()
        (repository / "blobs" / blob).write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{blob}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return snapshot
