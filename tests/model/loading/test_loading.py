import errno
import json
import os
import re
import shutil
from unittest.mock import Mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from rlmath.errors import UserError
from rlmath.model.batch import Batch
from rlmath.model.loading.source import resolve_model
from rlmath.model.policy import check_loadable, load_policy
from rlmath.prompting.tokenizer import byte_tokenizer
from rlmath.recipe.schema import LoraSpec, ModelSpec
from tests.helpers import (
    CPU,
    TINY_KIMI,
    TINY_MISTRAL,
    cache_offline,
    make_policy,
    move_adapter,
    random_examples,
    stock_logprobs,
)

EXAMPLES = random_examples((5, 9))


def logprobs(policy):
    return policy.network(Batch.pack(EXAMPLES, CPU)).logprobs


def load(path, lora=None, dtype=torch.float32, train=False):
    return load_policy(resolve_model(ModelSpec(path=str(path))), lora, dtype, CPU, train)


@pytest.fixture
def released(tmp_path):
    """A tiny model with the released checkpoint's tensor names."""
    policy = make_policy()
    policy.stock.save_pretrained(tmp_path / "released")
    policy.source.tokenizer.save_pretrained(tmp_path / "released")
    file = tmp_path / "released/model.safetensors"
    tensors = {name.replace("0.block_sparse_moe", "0.mlp"): value for name, value in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    return policy, file.parent


def test_the_fixture_has_the_released_layout(released, data_dir):
    def kinds(names):
        return {re.sub(r"\.\d+\.", ".N.", name) for name in names}

    lines = (data_dir / "kimi_linear/tensors.jsonl").read_text().splitlines()
    assert kinds(load_file(released[1] / "model.safetensors")) == kinds(json.loads(x)["name"] for x in lines)


@pytest.mark.parametrize("place", ["folder", "hub", "shards"])
def test_the_released_layout_loads_with_its_fp32_tensors_unrounded(place, released, tmp_path, monkeypatch):
    policy, path = released
    if place == "shards":
        tensors = load_file(path / "model.safetensors")
        (path / "model.safetensors").unlink()
        # Dealt out in turn, so that no layer, and no expert, is whole in one shard.
        files = {name: f"model-{index % 5 + 1:05}-of-00005.safetensors" for index, name in enumerate(tensors)}
        for file in set(files.values()):
            save_file(
                {name: tensors[name] for name in files if files[name] == file}, path / file, {"format": "pt"}
            )
        (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    if place == "hub":
        commit = cache_offline(path, "lab/tiny", tmp_path, monkeypatch).name
        path = "lab/tiny"
        assert resolve_model(ModelSpec(path=path)).revision == commit

    assert torch.equal(logprobs(load(path)), logprobs(policy))
    narrow = dict(load(path, dtype=torch.bfloat16).stock.named_parameters())
    for name, parameter in policy.stock.named_parameters():
        is_wide = name.endswith(("A_log", "dt_bias", "mlp.gate.weight"))
        assert torch.equal(narrow[name], parameter if is_wide else parameter.bfloat16()), name


def test_a_hub_model_s_own_faults_are_not_blamed_on_the_hub(released, tmp_path, monkeypatch):
    snapshot = cache_offline(released[1], "lab/tiny", tmp_path, monkeypatch)
    file = snapshot / "model.safetensors"
    save_file(load_file(file) | {"model.norm.weight": torch.ones(3)}, file, {"format": "pt"})
    with pytest.raises(UserError, match=r"config\.json: model\.norm\.weight has the shape \[3\], not"):
        load("lab/tiny")

    source = resolve_model(ModelSpec(path="lab/tiny"))
    with pytest.raises(RuntimeError) as no_memory:
        torch.empty(2**60)
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    # The downloader in Rust gives the system's words, and no error number.
    full_in_rust = RuntimeError(f"Data processing error: IO Error: {full.strerror} (os error 28)")
    for error, message in [
        (no_memory.value, "can't allocate memory"),
        (full, "the disk is full"),
        (full_in_rust, "the disk is full"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(UserError, match=message):
            patch.setattr("transformers.modeling_utils.cached_file", Mock(side_effect=error))
            patch.setattr("transformers.modeling_utils.safe_open", Mock(side_effect=error))
            load_policy(source, None, torch.float32, CPU)

    file.unlink()
    for name in ("lab/tiny", "lab/absent"):
        with pytest.raises(UserError, match="not cached, and HF_HUB_OFFLINE is set"):
            load(name)


def test_missing_and_damaged_weights_are_errors(released):
    file = released[1] / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if k != "lm_head.weight"}, file, {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks 1 of the model's tensors, such as lm_head\.weight"):
        load(released[1])
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UserError, match="Cannot load the weights"):
        load(released[1])


@pytest.mark.parametrize("config", [TINY_KIMI, TINY_MISTRAL], ids=["kimi", "tied"])
def test_a_saved_model_opens_in_stock_transformers_and_restores_every_tensor(config, tmp_path):
    policy = make_policy(config)
    policy.save(tmp_path)
    expected = logprobs(policy)
    torch.testing.assert_close(
        stock_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path), EXAMPLES), expected
    )
    for parameter in policy.stock.parameters():
        parameter.data.fill_(torch.nan)
    policy.restore(tmp_path)
    assert torch.equal(logprobs(policy), expected)


def test_an_adapter_opens_in_stock_peft_and_finds_its_base_after_a_move(released, tmp_path):
    policy = load(released[1], LoraSpec(rank=2), train=True)
    move_adapter(policy)
    policy.save(tmp_path / "adapter")
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(released[1]), tmp_path / "adapter")
    torch.testing.assert_close(stock_logprobs(stock, EXAMPLES), logprobs(policy))
    assert (logprobs(policy) - logprobs(released[0])).abs().max() > 1e-2

    (tmp_path / "moved").mkdir()
    for name in ("released", "adapter"):
        shutil.move(tmp_path / name, tmp_path / "moved")
    assert torch.equal(logprobs(load(tmp_path / "moved/adapter")), logprobs(policy))
    merged = load(tmp_path / "moved/adapter", train=True)
    torch.testing.assert_close(logprobs(merged), logprobs(policy))
    assert all(parameter.requires_grad for parameter in merged.network.parameters())

    shutil.rmtree(tmp_path / "moved/released")
    with pytest.raises(UserError, match="base model is gone"):
        load(tmp_path / "moved/adapter")


def test_an_adapter_on_random_weights_names_their_seed_and_refuses_others(tmp_path):
    policy = load_policy(resolve_model(ModelSpec(config=TINY_KIMI), seed=7), LoraSpec(), torch.float32, CPU)
    move_adapter(policy)
    policy.save(tmp_path)
    assert torch.equal(logprobs(load(tmp_path)), logprobs(policy))
    manifest = tmp_path / "rlmath.json"
    manifest.write_text(manifest.read_text().replace('"seed": 7', '"seed": 8'))
    with pytest.raises(UserError, match="trained on other base weights"):
        load(tmp_path)


def test_a_model_is_never_given_another_s_vocabulary(released, tmp_path):
    other = released[0].source.tokenizer
    other.add_tokens(["extra"])
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="another vocabulary"):
        resolve_model(ModelSpec(path=str(released[1]), tokenizer=str(tmp_path / "other")))


def test_a_folder_without_weights_is_refused_early(released):
    (released[1] / "model.safetensors").unlink()
    with pytest.raises(UserError, match="has no weights"):
        check_loadable(resolve_model(ModelSpec(path=str(released[1]))), None, torch.float32, CPU)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "rlmath.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="Upgrade rlmath"):
        load(tmp_path)


def test_the_48b_model_is_refused_where_it_cannot_fit(data_dir, monkeypatch):
    # Kimi's own has no part in this, and takes five seconds to convert.
    monkeypatch.setattr("rlmath.model.loading.source.load_tokenizer", lambda *_, **__: byte_tokenizer())
    source = resolve_model(ModelSpec(path=str(data_dir / "kimi_linear"), random_weights=True))
    monkeypatch.setattr("rlmath.model.memory.free_memory", lambda device: 79 * 2**30)
    with pytest.raises(UserError, match=r"49\.1B parameters need 9\d\.\d GiB .* 79\.0 GiB free"):
        check_loadable(source, LoraSpec(), torch.bfloat16, CPU)
    monkeypatch.setattr("rlmath.model.memory.free_memory", lambda device: 139 * 2**30)
    check_loadable(source, LoraSpec(), torch.bfloat16, CPU)
    with pytest.raises(UserError, match="Train an adapter instead"):
        check_loadable(source, None, torch.bfloat16, CPU)


def test_loading_onto_a_gpu_fetches_no_kernels_from_the_hub(released, device, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda self, use, *_, **__: asked.append(use))
    load_policy(resolve_model(ModelSpec(path=str(released[1]))), None, torch.float32, device)
    assert asked and not any(asked)
