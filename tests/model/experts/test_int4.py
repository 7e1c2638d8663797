"""The oracle for the 4-bit format is the compressed-tensors library."""

import json
import shutil

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor as Compressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from compressed_tensors.utils import is_match
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from rlmath.cli import app
from rlmath.errors import UserError
from rlmath.model.batch import Batch
from rlmath.model.experts import matrices, routed_experts
from rlmath.model.loading.released import write_released
from rlmath.model.loading.source import resolve_model
from rlmath.model.policy import check_loadable, load_policy
from rlmath.model.recomputation import update_bytes
from rlmath.recipe.reading import changed_keys, load_recipe
from rlmath.recipe.schema import ModelSpec
from rlmath.recipe.stored import as_stored
from rlmath.rollout.interface import Request, SamplingParams
from rlmath.rollout.sampler import Sampler
from tests.helpers import (
    CPU,
    TINY_KIMI,
    gradient_errors,
    make_policy,
    move_adapter,
    oracle,
    stock_logprobs,
)
from tests.model.experts.test_fp8 import EXAMPLES, LORA, load

# An expert's 160 inner columns are a block and a quarter.
CONFIG = TINY_KIMI | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "moe_intermediate_size": 160,
}
SCHEME = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, group_size=32))
SETTINGS = QuantizationConfig(config_groups={"group_0": SCHEME}, format="pack-quantized").model_dump(
    mode="json"
)


def tensors_of(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def compress(wide, folder, parts=(".experts.",), stretch=1.0):
    """Writes a checkpoint as the library packs it, and beside it, as the library then widens that."""
    packed, rounded = tensors_of(wide), tensors_of(wide)
    for name in [name for name in packed if any(part in name for part in parts)]:
        weight = packed.pop(name)
        scale, _ = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=-1), SCHEME.weights)
        state = Compressor.compress({"weight": weight, "weight_scale": stretch * scale}, SCHEME)
        packed |= {name.removesuffix("weight") + key: tensor for key, tensor in state.items()}
        rounded[name] = Compressor.decompress(state, SCHEME)["weight"]
    for kind, tensors in (("packed", packed), ("rounded", rounded)):
        shutil.copytree(wide, folder / kind)
        save_file(tensors, folder / kind / "model.safetensors", {"format": "pt"})
    edit_config(folder / "packed", quantization_config=SETTINGS)
    return folder / "packed", folder / "rounded"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder, policy = tmp_path_factory.mktemp("wide"), make_policy(CONFIG)
    policy.stock.model.layers[1].mlp.experts.down_proj.data[2, 3, 32:64] = 0
    write_released(policy.stock, policy.source.family.layout, folder)
    policy.source.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def compressed(wide, tmp_path_factory):
    return compress(wide, tmp_path_factory.mktemp("compressed"))


@pytest.fixture(autouse=True)
def in_uneven_pieces(monkeypatch):
    monkeypatch.setattr("rlmath.model.experts.format.EXPERTS_AT_ONCE", 4)


def assert_same_weights(policy, folder):
    expected = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, use_kernels=False
    ).state_dict()
    ours = policy.stock.state_dict()
    for name, experts in routed_experts(policy.stock).items():
        ours[f"{name}.gate_up_proj"], ours[f"{name}.down_proj"] = (
            m.widened(torch.float32) for m in matrices(experts)
        )
    assert ours.keys() == expected.keys()
    assert [name for name in ours if not torch.equal(ours[name].cpu(), expected[name])] == []


def test_a_bf16_checkpoint_is_rounded_as_the_library_rounds_it_and_is_still_recognised(
    wide, compressed, device
):
    policy = load(device, lora=None, path=str(wide), experts="int4")
    assert_same_weights(policy, compressed[1])
    assert policy.base_fingerprint == load(lora=None, path=str(wide)).base_fingerprint


@pytest.mark.parametrize(
    "parts", [(".experts.",), ("experts.", "0.self_attn.o_proj")], ids=["routed", "others too"]
)
def test_a_packed_checkpoint_loads_with_its_own_scales(parts, wide, tmp_path, device):
    # Calibration gives scales that rounding the widened weights would not find again.
    packed, rounded = compress(wide, tmp_path, parts, stretch=1.3)
    policy = load(device, lora=None, path=str(packed))
    assert policy.source.experts.name == "int4"
    assert_same_weights(policy, rounded)


def test_full_fine_tuning_widens_a_packed_checkpoint_and_saves_a_plain_one(compressed, tmp_path):
    policy = load_policy(resolve_model(ModelSpec(path=str(compressed[0]))), None, torch.float32, CPU)
    assert all(p.requires_grad and p.dtype == torch.float32 for p in policy.stock.parameters())
    policy.save(tmp_path)
    assert_same_weights(load(lora=None, path=str(tmp_path)), compressed[1])


def test_the_learner_and_the_engine_match_the_stock_model_on_the_rounded_weights(compressed, device):
    policy, rounded = load(device, path=str(compressed[0])), load(path=str(compressed[1]))
    move_adapter(policy), move_adapter(rounded)
    stock = oracle(rounded)
    logprobs, expected = (
        policy.network(Batch.pack(EXAMPLES, device)).logprobs,
        stock_logprobs(stock, EXAMPLES),
    )
    logprobs.sum().backward(), expected.sum().backward()
    assert (logprobs.cpu() - expected).abs().max() < 1e-4
    assert {name: e for name, e in gradient_errors(policy, stock).items() if not e < 1e-3} == {}

    (rollouts,) = Sampler(policy).sample([Request([1, 2, 3], 2, (0,))], SamplingParams(10))
    sampled = np.concatenate([rollout.logprobs for rollout in rollouts])
    assert np.abs(sampled - stock_logprobs(stock, rollouts).detach().numpy()).max() < 1e-4
    # An update widens a stack, however small it is in store.
    assert update_bytes(policy.network, 1, None) == update_bytes(rounded.network, 1, None)


def test_export_keeps_the_experts_as_the_library_packs_them_and_merges_the_rest(
    wide, compressed, tmp_path, monkeypatch
):
    monkeypatch.setattr("rlmath.model.loading.released.SHARD_BYTES", 30_000)
    policy = load(path=str(wide), experts="int4")
    move_adapter(policy)
    policy.save(tmp_path / "adapter")
    for experts in ("int4", "bf16"):
        arguments = ["export", str(tmp_path / "adapter"), str(tmp_path / experts), "--experts", experts]
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0

    for experts, theirs in zip(("int4", "bf16"), map(tensors_of, compressed), strict=True):
        ours = tensors_of(tmp_path / experts)
        assert {name: t.dtype for name, t in ours.items()} == {name: t.dtype for name, t in theirs.items()}
        changed = {name.split(".")[-2] for name in ours if not torch.equal(ours[name], theirs[name])}
        assert changed == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert_same_weights(load(lora=None, path=str(tmp_path / "int4")), tmp_path / "bf16")

    config = QuantizationConfig(
        **json.loads((tmp_path / "int4/config.json").read_text())["quantization_config"]
    )
    assert (config.format, config.config_groups["group_0"].weights) == ("pack-quantized", SCHEME.weights)
    ours, linear = tensors_of(tmp_path / "int4"), torch.nn.Linear(1, 1)
    for layer in {name.rpartition(".")[0] for name in ours}:
        assert is_match(layer, linear, ["Linear"], config.ignore) == (f"{layer}.weight_packed" in ours)


def with_weights(**changes):
    group = SETTINGS["config_groups"]["group_0"]
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quant_method": "awq"}, "quant_method=awq"),
        ({"format": "nvfp4-pack-quantized"}, "format=nvfp4-pack-quantized"),
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (with_weights(num_bits=8), "num_bits=8"),
        (with_weights(group_size=128), "group_size=128"),
        (with_weights(symmetric=False), "symmetric=False"),
        (with_weights(actorder="group"), "actorder=group"),
        ({"config_groups": {"W4A16": ["Linear"]}}, "preset W4A16"),
        (
            {
                "config_groups": {
                    "a": with_weights()["config_groups"]["group_0"] | {"input_activations": {"num_bits": 8}}
                }
            },
            "input_activations",
        ),
    ],
)
def test_another_scheme_is_refused_by_name(changes, named, compressed, tmp_path):
    shutil.copytree(compressed[0], tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, quantization_config=SETTINGS | changes)
    with pytest.raises(UserError, match=f"is quantized with .*{named}"):
        resolve_model(ModelSpec(path=str(tmp_path)))


@pytest.mark.parametrize("lost", ["weight_scale", "weight_packed"])
def test_a_packed_checkpoint_that_lacks_a_tensor_is_refused(lost, compressed, tmp_path):
    shutil.copytree(compressed[0], tmp_path, dirs_exist_ok=True)
    tensors = tensors_of(compressed[0])
    del tensors[f"model.layers.1.block_sparse_moe.experts.5.w3.{lost}"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"lack model\.layers\.1\.block_sparse_moe\.experts\.5\.w3\.weight"):
        load(path=str(tmp_path))


def test_int4_is_refused_where_it_cannot_apply():
    with pytest.raises(UserError, match=r"needs model\.lora"):
        load_recipe("quickstart", ["model.experts=int4"])
    with pytest.raises(UserError, match="multiples of 32, and they are 32 and 24"):
        check_loadable(resolve_model(ModelSpec(config=TINY_KIMI, experts="int4")), LORA, torch.float32, CPU)


def test_the_older_fp8_key_means_the_same_in_a_recipe_and_in_a_saved_adapter(tmp_path):
    def recipe(*overrides):
        return load_recipe("quickstart", ["model.lora.rank=4", *overrides])

    old, new = recipe("model.fp8_experts=true"), recipe("model.fp8_experts=false", "model.experts=fp8")
    assert old == new and as_stored(old).model.experts == "fp8"
    assert changed_keys(old, recipe()) == ["model.experts"]
    with pytest.raises(UserError, match=r"remove model\.fp8_experts"):
        recipe("model.fp8_experts=true", "model.experts=int4")

    load(config=CONFIG, experts="fp8").save(tmp_path)
    manifest = json.loads((tmp_path / "rlmath.json").read_text())
    manifest["base"]["fp8_experts"] = manifest["base"].pop("experts") == "fp8"
    (tmp_path / "rlmath.json").write_text(json.dumps(manifest))
    assert load(path=str(tmp_path)).source.experts.name == "fp8"
    assert load(path=str(tmp_path), experts="int4").source.experts.name == "int4"
