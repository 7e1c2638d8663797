"""`rlmath plan`. Its estimates are held against the benchmark's stored rows, which GPUs measured."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from benchmarks.setup import LORA, Setup
from benchmarks.shapes import SHAPES
from benchmarks.steps import problems
from rlmath.cli import app
from rlmath.errors import UserError
from rlmath.model.loading.source import resolve_model
from rlmath.model.memory import GIB
from rlmath.model.policy import load_policy
from rlmath.planning.budget import Shapes
from rlmath.planning.cards import CARDS
from rlmath.planning.plan import make_plan
from rlmath.planning.timing import Pace
from rlmath.recipe.schema import ModelSpec
from rlmath.rollout.runner import Decoding
from rlmath.rollout.weights import SamplingWeights
from rlmath.train import train
from tests.model.families.configs import FAMILIES
from tests.run_fixtures import in_a_fresh_folder, recipe  # noqa: F401
from tests.runs import MISTRAL, ROOT, TWO_LAYERS

MEASURED = json.loads((ROOT / "docs/results/benchmark.json").read_text())
NAMES = {"h200": "NVIDIA H200", "h100": "NVIDIA H100 80GB HBM3"}
FP8 = "model.fp8_experts=true"


@pytest.fixture(scope="module")
def built_shapes():
    return {}


@pytest.fixture
def large(built_shapes, monkeypatch):
    """The benchmark's recipe. Its plans share the weightless models, which take a second each to build."""
    build = Shapes.of

    def build_once(source, *settings):
        if (key := repr((source.config, source.experts, settings))) not in built_shapes:
            built_shapes[key] = build(source, *settings)
        return built_shapes[key]

    monkeypatch.setattr(Shapes, "of", build_once)
    Path("problems.json").write_text(json.dumps([{"problem": p, "answer": "0"} for p in problems(Setup())]))
    settings = {
        "steps": 10,
        "model": {"config": Setup().config, "lora": LORA.model_dump()},
        "data": {"train": "problems.json", "instruction": ""},
        "rollout": {"max_new_tokens": 256},
        "learner": {"micro_batch_tokens": 32768},
    }
    Path("large.yaml").write_text(json.dumps(settings))
    return "large.yaml"


def command(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)])


STEPS = [
    ("h200", "step", []),
    ("h200", "step fp8", [FP8]),
    ("h100", "step fp8", [FP8]),
    ("h200", "many", ["rollout.max_new_tokens=4096"]),
    ("h200", "longest", ["rollout={prompts: 1, samples: 2, max_new_tokens: 32768}"]),
]
OUTDATED = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="measured with a learner that kept fewer activations"
)


@pytest.mark.parametrize(("card", "part", "overrides"), STEPS)
def test_step_times_are_near_those_measured(large, card, part, overrides):
    (row,), plan = MEASURED[NAMES[card]][part]["rows"], make_plan(large, overrides, CARDS[card], 1)
    assert plan.fits and plan.is_measured
    assert plan.times[-1].step_s == pytest.approx(row["step_s"], rel=0.25)
    assert plan.times[0].step_s < plan.times[1].step_s < plan.times[2].step_s


@pytest.mark.parametrize(
    ("card", "part", "overrides"),
    [pytest.param(*row, marks=OUTDATED) if row[1] == "longest" else row for row in STEPS],
)
def test_the_peak_is_near_that_measured(large, card, part, overrides):
    (row,), plan = MEASURED[NAMES[card]][part]["rows"], make_plan(large, overrides, CARDS[card], 1)
    assert plan.peak_gib == pytest.approx(row["peak_gib"], rel=0.03 if part == "step" else 0.1)


@pytest.mark.parametrize("shape", ["qwen3-4b", "qwen3.5-35b"])
def test_another_family_s_step_is_near_that_measured(large, shape):
    (row,) = MEASURED[NAMES["h200"]][f"step {shape}"]["rows"]
    plan = make_plan(large, [f"model.config={json.dumps(SHAPES[shape])}"], CARDS["h200"], 1)
    ours = plan.times[-1].sampling_s, plan.times[-1].update_s, plan.peak_gib
    assert ours == pytest.approx((row["rollouts_s"], row["update_s"], row["peak_gib"]), rel=0.25)


@pytest.mark.parametrize(
    ("card", "part"),
    [
        *(("h200", part) for part in ("long", "short", "short-sync", "wide int4")),
        *(("h100", part) for part in ("short fp8", "short-sync fp8", "wide int4")),
    ],
)
def test_speeds_on_uneven_lengths_are_near_those_measured(large, card, part):
    (row,), cap = MEASURED[NAMES[card]][part]["rows"], 8192 if part == "long" else 2048
    overrides = [f"rollout={{max_new_tokens: {cap}, max_lag: {row['max_lag']}}}", *[FP8] * ("fp8" in part)]
    overrides.append(f"learner.micro_batch_tokens={row['micro_batch_tokens']}")
    overrides += ["model.experts=int4", "rollout.max_batch=768"] * (part == "wide int4")
    plan = make_plan(large, overrides, CARDS[card], 1)
    typical, tokens = plan.times[1], 256 * plan.times[1].mean_tokens
    if row["max_lag"]:
        assert plan.sequences == pytest.approx(row["decode_batch"], rel=0.05)
    assert tokens / typical.sampling_s == pytest.approx(row["sampled_tokens_per_s"], rel=0.15)
    assert tokens / typical.update_s == pytest.approx(row["update_tokens_per_s"], rel=0.15)


@pytest.mark.parametrize("lora", [None, LORA])
@pytest.mark.parametrize("family", ["kimi_linear", "llama"])
def test_the_fused_copies_are_those_that_an_engine_makes(family, lora):
    source = resolve_model(ModelSpec(config=FAMILIES[family]))
    network = SamplingWeights(load_policy(source, lora, torch.bfloat16, torch.device("cpu"))).current()
    own = {weight.data_ptr() for weight in network.parameters()}
    copies = sum(tensor.nbytes for tensor in Decoding(network).fused.tensors if tensor.data_ptr() not in own)
    assert Shapes.of(source, lora, "auto").fused_bytes == copies > 0


def pace_of(card, experts="bf16", shape="kimi-linear-48b"):
    source = resolve_model(ModelSpec(config=Setup(shape=shape).config, experts=experts))
    return Pace(Shapes.of(source, LORA, "auto"), CARDS[card], prompt=100, micro_batch_tokens=32768)


@pytest.mark.parametrize(
    ("card", "part", "model", "tolerance"),
    [
        ("h200", "decode", {}, 0.15),
        ("h200", "decode fp8", {"experts": "fp8"}, 0.15),
        ("h100", "decode fp8", {"experts": "fp8"}, 0.15),
        ("h200", "decode int4", {"experts": "int4"}, 0.15),
        *(("h200", f"decode {shape}", {"shape": shape}, 0.25) for shape in list(SHAPES)[1:]),
    ],
)
def test_decoding_steps_under_even_routing_are_near_those_measured(card, part, model, tolerance):
    pace, rows = pace_of(card, **model), MEASURED[NAMES[card]][part]["rows"]
    rows = [row for row in rows if row.get("routing") != "skewed"]
    estimates = [1000 * pace.decoding_step(row["batch"], row["context"]) for row in rows]
    assert rows and estimates == pytest.approx([row["step_ms"] for row in rows], rel=tolerance)


def test_a_draining_batch_is_near_that_measured():
    (row,) = MEASURED[NAMES["h200"]]["tail"]["rows"]
    lengths = np.random.default_rng(0).integers(64, 2049, (128, 8))
    speed = lengths.sum() / pace_of("h200").sampling(lengths, 512)
    assert speed == pytest.approx(row["spread_tokens_per_s"], rel=0.15)


def test_widening_4_bit_experts_takes_as_long_as_measured():
    row, lengths = MEASURED[NAMES["h200"]]["update int4"]["rows"][0], np.full(8, 4096 - 100)
    packed, whole = (pace_of("h200", experts).training(lengths, 0) for experts in ("int4", "bf16"))
    assert 1000 * (packed - whole) == pytest.approx(row["widening_ms"], rel=0.15)


@pytest.mark.parametrize(
    ("card", "part"),
    [("h200", "full-of-8"), ("h200", "lora-of-2"), ("h100", "lora-of-8"), ("h100", "full-of-16")],
)
def test_one_process_of_many_is_near_that_measured(large, card, part, monkeypatch):
    # The benchmark's host had 128 GiB.
    monkeypatch.setattr("rlmath.planning.budget.HOST_BYTES_FOR_PARKING", 30 * GIB)
    row, (training, _, gpus) = MEASURED[NAMES[card]][part]["rows"][1], part.split("-")
    overrides = ["model.lora=null"] * (training == "full") + [
        "rollout={prompts: 128, max_new_tokens: 8192, max_lag: 4}",
        f"learner={{micro_batch_tokens: {row['micro_batch_tokens']}, activation_checkpointing: true}}",
    ]
    plan = make_plan(large, overrides, CARDS[card], int(gpus))
    assert plan.fits
    assert (plan.peak_gib, plan.sequences) == pytest.approx((row["peak_gib"], row["in_flight"]), rel=0.1)


@pytest.mark.parametrize(("cap", "ran"), [(38, True), (37, False)])
def test_4_bit_experts_fit_where_they_ran(large, cap, ran):
    """Of the cap, CUDA itself and fragments took 1 GiB."""
    overrides = ["model.experts=int4", "rollout={prompts: 1, max_new_tokens: 8192, max_lag: 1}"]
    card = replace(CARDS["h100"], gib=cap - 1)
    assert make_plan(large, [*overrides, "learner.micro_batch_tokens=9216"], card, 1).fits == ran


@pytest.mark.parametrize(
    ("card", "overrides", "obstacle", "remedy"),
    [
        ("H100", [], "alone take 91.", "model.experts=fp8"),
        ("a100-80gb", [], "alone take 91.", "model.experts=int4"),
        ("a100-80gb", [FP8], "cannot compute with fp8", "model.fp8_experts=false model.experts=int4"),
        ("h200", ["model.lora=null"], "training state", "model.lora.rank=16"),
        (
            "h100",
            [FP8, "learner.micro_batch_tokens=131072", "rollout.prompts=64"],
            "an update on",
            "micro_batch_tokens=32768",
        ),
    ],
)
def test_a_run_that_does_not_fit_is_refused_with_settings_that_do(large, card, overrides, obstacle, remedy):
    result = command(large, *overrides, "--gpu", card, "--json")
    plan = json.loads(result.stdout)
    assert result.exit_code and not plan["fits"] and plan["peak_gib"] > 0
    assert obstacle in str(result.exception) and remedy in str(result.exception)
    for offered in (plan["remedies"][0], plan["remedies"][-1]):
        assert command(large, *overrides, "--gpu", card, *offered.split()).exit_code == 0


def test_experts_are_shared_out_within_a_machine_as_the_manual_says(large):
    manual = (ROOT / "docs/scaling.md").read_text()
    for training, gpus, card in [
        ("Full", 8, "H200"),
        ("Full", 16, "H100"),
        ("LoRA, bf16 experts", 8, "H100"),
    ]:
        overrides = ["model.lora=null"] * (training == "Full") + ["learner.activation_checkpointing=true"]
        rollout = "rollout={prompts: 128, max_new_tokens: 8192, max_lag: 4}"
        plan = make_plan(large, [*overrides, rollout], CARDS[card.lower()], gpus)
        part = "trained weights and their state" if training == "Full" else "frozen weights"
        assert plan.fits and plan.launch == "FSDP2" and plan.sequences > 256
        gib = f"{plan.sampling_gib[part]:.1f} | {plan.updating_gib[part]:.1f}"
        assert f"| {training} | {gpus} | {gib} | {card} |" in manual


def test_the_plan_shows_what_training_then_does_and_writes_nothing(recipe):  # noqa: F811
    Path("mine.py").write_text(
        "def chatty(completions):\n    print('hi')\n    return [0.5] * len(completions)\n"
    )
    with Path("tiny.csv").open("a") as file:
        file.write(f"90+0=,90\n{'1+' * 600}1=,601\n")
    rewards = "rewards=[rlmath.rewards.accuracy:accuracy, {function: mine.py:chatty, weight: 2}]"
    settings = [*TWO_LAYERS, rewards, "data.drop_long_prompts=true", "steps=1", "eval.benchmarks=[]"]
    plan = json.loads(command(recipe, *settings, "--json").stdout)
    assert not Path("run").exists()
    assert [trial["rewards"] for trial in plan["trials"].values()] == [
        {"accuracy": 1, "chatty": 0.5},
        {"accuracy": 0, "chatty": 0.5},
    ]
    assert (plan["trials"]["right"]["total"], plan["problems"], sum(plan["dropped"].values())) == (2, 20, 2)
    text = command(recipe, *settings, "--gpu", "RTX4090").stdout
    assert f"{plan['prompt']}<<<" in text and "scaled from the rtx4090's specifications" in text

    first = (train(recipe, settings) / "rollouts/step-1/rollouts.jsonl").read_bytes().splitlines()[0]
    assert json.loads(first)["prompt"] == plan["prompt"]


def test_data_without_answers_and_a_dropped_system_message_are_shown_as_such(recipe, caplog):  # noqa: F811
    Path("open.csv").write_text("problem\nName a number.\n")
    Path("last.jinja").write_text("{{ messages[-1].content }}")
    prompt = ["model.chat_template=last.jinja", "data.system_prompt=Be brief.", r'rollout.stop="\nQ:"']
    text = command(recipe, *TWO_LAYERS, *prompt, "data.train=open.csv", f"steps={10**12}").stdout
    assert 'Name a number.<<<\nA reply stops at "\\nQ:"' in text
    assert "(one): \\boxed{5}" in text and "right" not in text
    assert "leaves out the system message" in caplog.text


def test_another_architecture_gets_memory_and_no_time(recipe):  # noqa: F811
    plan = make_plan(recipe, [MISTRAL], CARDS["l40s"], 2)
    assert plan.fits and plan.launch == "FSDP2" and plan.sampling_gib["rollout cache"] > 0 and not plan.times


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "h1000"], "Did you mean"),
        (["data.train=missing.csv"], "missing.csv"),
        (["model.lora.targets=nothing"], "nothing"),
        (["out=tiny.csv/run"], "tiny.csv is not a folder"),
        (["data.max_prompt_tokens=2"], "longer than data.max_prompt_tokens"),
    ],
)
def test_the_trainers_mistakes_are_the_plans(recipe, arguments, message):  # noqa: F811
    error = command(recipe, *arguments).exception
    assert isinstance(error, UserError) and message in str(error)
