"""Checkpoints in their makers' layouts, which Transformers writes here, through training to an export."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.utils.match import match_name
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks.shapes import SHAPES
from rlmath.errors import UserError
from rlmath.model.batch import Batch
from rlmath.model.loading.source import resolve_model
from rlmath.model.loading.weights import skeleton
from rlmath.model.policy import load_policy
from rlmath.prompting.tokenizer import byte_tokenizer
from rlmath.recipe.schema import LoraSpec, ModelSpec
from rlmath.run.export import export
from tests.helpers import CPU, make_policy, move_adapter, random_examples, stock_logprobs
from tests.model.families.configs import FAMILIES, LING, QWEN35, QWEN35_MOE

EXAMPLES = random_examples((5, 20))
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
# Keys of Ling-3.0-tiny's config.json that Transformers would not write so. They change no result.
LING_AS_PUBLISHED = {
    "kda_lower_bound": -5,
    "mtp_loss_scaling_factor": 0,
    "partial_rotary_factor": 0.5,
    "rope_interleave": True,
    "use_mla_nope": False,
    "score_function": "sigmoid",
    "auto_map": {"AutoConfig": "configuration_bailing_moe_v3.BailingMoeV3Config"},
}
# tests/run/test_export.py holds Kimi Linear to its real release. The last two sample through generate().
RELEASES = {
    "qwen3_5": QWEN35,
    "qwen3_5_moe": QWEN35_MOE,
    "ling": LING,
    "ling-limits": LING | {"expert_swiglu_limit_list": [0, 0, 4]},
    "qwen3_5-widths": QWEN35 | {"linear_value_head_dim": 16},
}
every_layout = pytest.mark.parametrize("config", RELEASES.values(), ids=RELEASES)
with_experts = pytest.mark.parametrize("config", [QWEN35_MOE, LING], ids=["qwen3_5_moe", "ling"])


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_release(config, folder):
    """With a vision tower where the makers have one, and a tensor of an extra prediction layer."""
    stock = make_policy(config | {"vocab_size": 264}).stock.bfloat16()
    if config["model_type"] == "bailing_hybrid":
        stock.save_pretrained(folder)
        extras = ["model.layers.3.eh_proj.weight"]
    elif "qwen3_5" not in config["model_type"]:
        stock.save_pretrained(folder)
        edit_config(folder, rope_parameters=None, **older_rotary_keys(stock.config.rope_parameters))
        extras = []
    else:
        settings = {
            "text_config": stock.config.to_dict(),
            "vision_config": VISION | {"num_position_embeddings": 4},
        }
        outer = AutoConfig.for_model(config["model_type"].removesuffix("_text"), **settings)
        outer.tie_word_embeddings = stock.config.tie_word_embeddings
        whole = AutoModelForImageTextToText.from_config(outer, dtype=torch.bfloat16)
        whole.model.language_model.load_state_dict(stock.model.state_dict())
        whole.save_pretrained(folder, save_original_format=False)
        (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
        extras = ["mtp.fc.weight"]
    tensors = load_file(folder / "model.safetensors") | {
        name: torch.randn(4, 8).bfloat16() for name in extras
    }
    # Transformers writes `dense` for each of Ling's output projections, and its makers only for MLA's.
    renamed = {re.sub(r"([02]\.attention)\.dense", r"\1.o_proj", name): t for name, t in tensors.items()}
    rewrite_weights(folder, renamed)
    byte_tokenizer().save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def rewrite_weights(folder, tensors):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, Path(folder, "whole"))
    Path(folder, "whole").replace(Path(folder, "model.safetensors"))


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def edit_config(folder, **changes):
    """None removes a key."""
    kept = {key: value for key, value in (read_config(folder) | changes).items() if value is not None}
    Path(folder, "config.json").write_text(json.dumps(kept))


def older_rotary_keys(parameters):
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling if len(scaling) > 1 else None}


def load(path, lora=None, **spec):
    return load_policy(resolve_model(ModelSpec(path=str(path), lora=lora, **spec)), lora, torch.float32, CPU)


@torch.no_grad()
def logprobs(policy):
    return policy.network(Batch.pack(EXAMPLES, CPU)).logprobs


@every_layout
def test_an_export_of_a_saved_model_is_the_release_again_though_that_is_gone(config):
    released = write_release(config, Path("release"))
    settings, names = read_config("release"), {file.name for file in Path("release").iterdir()}
    policy = load("release")
    expected = stock_logprobs(AutoModelForCausalLM.from_pretrained("release", dtype=torch.float32), EXAMPLES)
    assert (logprobs(policy) - expected).abs().max() < 1e-4
    policy.save(Path("first"))
    shutil.rmtree("release")
    load("first").save(Path("second"))

    export("second", Path("exported"))

    exported = load_file("exported/model.safetensors")
    torch.testing.assert_close(exported, released, rtol=0, atol=0, check_dtype=False)
    widened = {name for name, tensor in exported.items() if tensor.dtype != torch.bfloat16}
    assert all(
        name.endswith(("A_log", "dt_bias", "expert_bias", "linear_attn.norm.weight")) for name in widened
    )
    assert read_config("exported") == settings
    assert names <= {file.name for file in Path("exported").iterdir()}


@every_layout
def test_a_model_from_a_config_exports_for_stock_transformers(config):
    policy = make_policy(config)
    for tensor in policy.stock.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    policy.save(Path("model"))
    export("model", Path("exported"))
    loaded = AutoModelForCausalLM.from_pretrained("exported", dtype=torch.float32)
    assert torch.equal(stock_logprobs(loaded, EXAMPLES), stock_logprobs(policy.stock, EXAMPLES))


def test_ling_tiny_s_shape_has_the_tensors_of_its_release():
    """Their count, and which are in fp32, are as MLLM's validator of that checkpoint has them."""
    source = resolve_model(ModelSpec(config=SHAPES["ling-3.0-tiny"]))
    wholes, layout = skeleton(source.config).state_dict().items(), source.layout
    names = [name for whole in wholes for name, _ in layout.parts(*whole, source.config)]
    in_fp32 = {name.split(".", 3)[3] for name in names if layout.dtype(name) == torch.float32}
    assert len(set(names)) == 9283
    assert in_fp32 == {"attention.A_log", "attention.dt_bias", "mlp.gate.expert_bias"}


@every_layout
def test_a_merged_adapter_has_the_release_s_names_and_config(config):
    released = write_release(config, Path("release"))
    policy = load("release", LoraSpec(rank=2))
    move_adapter(policy)
    policy.save(Path("adapter"))
    export("adapter", Path("exported"))
    exported = load_file("exported/model.safetensors")
    assert exported.keys() == released.keys() and read_config("exported") == read_config("release")
    changed = {name for name in released if not torch.equal(exported[name].bfloat16(), released[name])}
    assert len(changed) == sum("lora_B" in name for name, _ in policy.stock.named_parameters())


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(("lora", "dtype"), [(None, torch.float32), (LoraSpec(rank=2), torch.bfloat16)])
def test_plain_attention_exports_with_its_names_and_the_rotary_keys_of_transformers_4(family, lora, dtype):
    released = write_release(FAMILIES[family], Path("release"))
    load("release", lora).save(Path("saved"))
    export("saved", Path("exported"))
    expected = {name: tensor.to(dtype) for name, tensor in released.items()}
    torch.testing.assert_close(load_file("exported/model.safetensors"), expected, rtol=0, atol=0)
    for key in ("architectures", "rope_theta", "rope_scaling"):
        assert read_config("exported").get(key) == read_config("release").get(key)
    assert torch.equal(logprobs(load("exported")), logprobs(load("release")))


@every_layout
def test_an_export_follows_a_saved_model_s_edited_config(config):
    write_release(config, Path("release"))
    policy = load("release")
    policy.save(Path("saved"))
    rotation = read_config("saved")["rope_parameters"] | {"rope_type": "linear", "factor": 4.0}
    length = "model_max_length" if "model_max_length" in read_config("saved") else "max_position_embeddings"
    edit_config("saved", rope_parameters=rotation, **{length: 777})
    export("saved", Path("exported"))
    exported, settings = load("exported"), read_config("exported")
    assert (
        settings.get("text_config", settings)["max_position_embeddings"]
        == exported.source.context_length
        == 777
    )
    assert (logprobs(exported) - logprobs(load("saved"))).abs().max() < 1e-5
    assert (logprobs(exported) - logprobs(policy)).abs().max() > 1e-3


@every_layout
def test_an_untouched_release_exports_unmoved_whatever_lies_beside_its_weights(config):
    write_release(config, Path("release"))
    Path("release/model_q4.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "by 0 on average and 0 at most" in export("release", Path("exported"))


@pytest.mark.parametrize(
    ("config", "edit"),
    [
        (LING, lambda settings: LING_AS_PUBLISHED),
        (QWEN35, lambda settings: {"text_config": settings["text_config"] | {"initializer_range": 1}}),
    ],
    ids=["ling", "qwen3_5"],
)
def test_a_whole_number_for_a_float_loads_and_exports_for_stock_transformers(config, edit):
    write_release(config, Path("release"))
    expected = logprobs(load("release"))
    edit_config("release", **edit(read_config("release")))
    assert torch.equal(logprobs(load("release")), expected)
    export("release", Path("exported"))
    loaded = AutoModelForCausalLM.from_pretrained("exported", dtype=torch.float32)
    assert (stock_logprobs(loaded, EXAMPLES) - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kda_lower_bound": "low"}, "'kda_lower_bound' expected float, got str"),
        ({"rope_interleave": False}, "rope_interleave must be true"),
        ({"use_mla_nope": True}, "use_mla_nope must be false"),
        ({"score_function": "softmax"}, "score_function must be sigmoid"),
    ],
)
def test_a_ling_config_that_transformers_cannot_compute_either_is_refused_with_the_cause(change, message):
    write_release(LING, Path("release"))
    edit_config("release", **change)
    with pytest.raises(UserError, match=message):
        load("release")


@with_experts
def test_the_experts_of_an_extra_prediction_layer_are_as_the_exported_config_says(config):
    released = write_release(config, Path("release"))
    extra = f"{'model.layers.3' if config is LING else 'mtp.layers.0'}.mlp.experts.0.up_proj.weight"
    rewrite_weights("release", released | {extra: torch.randn(32, 32).bfloat16()})
    export("release", Path("packed"), int4=True)
    tensors, ignored = (
        load_file("packed/model.safetensors"),
        read_config("packed")["quantization_config"]["ignore"],
    )
    for layer, _, leaf in (name.rpartition(".") for name in tensors):
        if leaf in ("weight", "weight_packed"):
            assert any(match_name(layer, pattern) for pattern in ignored) == (leaf == "weight"), layer

    # Others' 4-bit checkpoints may pack them too.
    donor = next(name for name in tensors if name.endswith("up_proj.weight_packed")).removesuffix("_packed")
    del tensors[extra]
    rewrite_weights(
        "packed", tensors | {extra + end: tensors[donor + end] for end in ("_packed", "_scale", "_shape")}
    )
    export("packed", Path("widened"))
    widened = load_file("widened/model.safetensors")
    levels = unpack_from_int32(tensors[f"{donor}_packed"], 4, torch.Size([32, 32]))
    assert widened.keys() == {*released, extra}
    assert torch.equal(widened[extra], levels * tensors[f"{donor}_scale"])


@with_experts
def test_an_adapter_on_packed_experts_opens_on_any_format_and_exports_packed(config):
    released = write_release(config, Path("release"))
    policy = load("release", LoraSpec(rank=2), experts="int4")
    untouched = logprobs(policy)
    policy.save(Path("untouched"))
    move_adapter(policy)
    policy.save(Path("adapter"))
    errors = {
        name: (logprobs(load("adapter", LoraSpec(rank=2), experts=name)) - logprobs(policy)).abs().max()
        for name in ("int4", "fp8", "bf16")
    }
    assert errors["int4"] == 0 and errors["fp8"] > 0 and errors["bf16"] > 0
    base = AutoModelForCausalLM.from_pretrained("release", dtype=torch.float32)
    expected = stock_logprobs(PeftModel.from_pretrained(base, "adapter"), EXAMPLES)
    assert (logprobs(load("adapter", LoraSpec(rank=2), experts="bf16")) - expected).abs().max() < 1e-4

    export("untouched", Path("exported"), int4=True)

    exported = load_file("exported/model.safetensors")
    assert {name for name in released if ".experts." not in name} < set(exported)
    assert any(name.endswith("experts.7.gate_proj.weight_packed") for name in exported)
    assert (logprobs(load("exported", LoraSpec(rank=2))) - untouched).abs().max() < 1e-5
