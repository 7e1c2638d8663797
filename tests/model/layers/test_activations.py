from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend

from rlmath.kernels.packing import Packing
from rlmath.recipe.schema import LoraSpec
from tests.helpers import CPU, make_policy, needs_triton
from tests.model.families.configs import FAMILIES


def bytes_kept(forward):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        forward()
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}.values())


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
@pytest.mark.parametrize("lengths", [[256, 256], [20, 490]], ids=["planned", "the last is copied"])
def test_attention_keeps_no_more_for_the_backward_pass_than_it_declares(lengths, monkeypatch):
    for choice in ("attention.use_tensor_cores", "attention._suits_cudnn", "rms_norm.use_triton"):
        monkeypatch.setattr(f"rlmath.kernels.{choice}", lambda *_: True)
    # These two keep the same tensors as cuDNN and the fused rotation do.
    monkeypatch.setattr("rlmath.model.layers.rotary.rotate", lambda x, *_: x.clone())
    monkeypatch.setattr("rlmath.kernels.attention._CUDNN_FIRST", [SDPBackend.FLASH_ATTENTION])
    config = FAMILIES["qwen3"] | {"num_attention_heads": 8, "head_dim": 32}
    mixer = make_policy(config, dtype=torch.bfloat16).network.model.layers[0].mixer
    x = torch.randn(sum(lengths), 32).bfloat16()
    kept = bytes_kept(lambda: mixer(x, Packing(lengths, CPU), None))
    declared = len(x) * mixer.activations.kept + x.nbytes
    assert declared / 2 < kept < declared


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
@pytest.mark.parametrize("lora", [None, LoraSpec(), LoraSpec(rank=1, targets=["up_proj", "down_proj"])])
def test_a_feed_forward_block_keeps_for_each_token_what_it_declares(lora, monkeypatch):
    monkeypatch.setattr("rlmath.kernels.dense_swiglu.use_triton", lambda _: True)
    policy = make_policy(FAMILIES["qwen3"] | {"intermediate_size": 1024}, lora, torch.bfloat16)
    mlp = policy.network.model.layers[0].mlp
    one, two = (bytes_kept(partial(mlp, torch.randn(n, 32).bfloat16().requires_grad_())) for n in (1, 2))
    # The rest is its input, and the adapters' narrow products.
    assert 0 <= two - one - mlp.activations.kept <= 2 * 32 + 4
