"""Two gloo ranks under `accelerate launch`, with one process as their oracle."""

import json
import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from safetensors.torch import load_file

from rlmath.cli import app
from rlmath.errors import UserError
from rlmath.model.loading.source import resolve_model
from rlmath.model.memory import GIB, Footprint
from rlmath.model.policy import check_loadable
from rlmath.parallel.processes import join_processes
from rlmath.recipe.schema import LoraSpec, ModelSpec
from rlmath.train import train
from tests import forks
from tests.helpers import TINY_MISTRAL, WIDE_KIMI, make_policy, relative_error
from tests.parallel.comparing import assert_same_metrics, check_gradients, check_shares, flat, gradients, seen
from tests.parallel.ranks import observed_train
from tests.runs import LORA, MISTRAL, PPO, ROOT, STREAMING, TWO_LAYERS, WARM_START, metrics, weights

CONFIGS = ROOT / "recipes/accelerate"
# One process has two prompts and the other one, so they differ in their numbers of micro-batches.
UNEVEN = ["learner.micro_batch_tokens=45", "data.train=sums.csv", "eval.benchmarks=one.csv", *TWO_LAYERS]
PTX = ["algorithm.ptx_coef=0.1", "algorithm.ptx_batch=1", "data.ptx=sums.csv"]
# The second process has no prompt, no eval problem and no demonstration.
EMPTY = [*PPO, *PTX, "rollout.prompts=1", "algorithm.minibatches=3", "algorithm.epochs=1"]
# Rewards differ on one problem only, so ranks retry at different times, and whole shares stay filtered.
FILTERED = [
    "algorithm.name=dapo",
    "algorithm.resample_rounds=1",
    "rewards=picky.py:picky",
    "rollout.prompts=2",
]
CASES = {
    "grpo": (True, ["learner.activation_checkpointing=true", "data.preselect={samples: 2, above: -1}"]),
    "grpo-lora-filtered": (True, [LORA, *FILTERED, "algorithm.kl_coef=0"]),
    "ppo-mistral": (True, [*PPO, MISTRAL, "algorithm.epochs=1", "learner.activation_checkpointing=true"]),
    "ppo-empty": (True, [*EMPTY, "algorithm.target_kl=10", "algorithm.entropy_coef=0.1"]),
    "ppo-lora": (True, [*PPO, LORA, "algorithm.epochs=1", "learner.activation_checkpointing=true"]),
    "ddp-ppo": (False, [*PPO, *PTX, "algorithm.epochs=1"]),
    "ddp-lora-empty": (False, [*EMPTY, LORA, "model.fp8_experts=true"]),
}
WARM = [*UNEVEN, "steps=1", "warm_start={data: sums.csv, steps: 3, batch_size: 2, learning_rate: 1.0e-3}"]
BF16 = [*UNEVEN, "steps=1", "model.dtype=bfloat16"]
# Each runs under both FSDP2 and DDP.
ONE_STEP = {
    "warm": WARM,
    "warm-lora": [*WARM, "model.path=grpo/model", LORA],
    "bf16": BF16,
    "bf16-lora": [*BF16, LORA],
}
LAGGED = [*UNEVEN, *STREAMING, "rollout.save_every=1", "steps=4", "checkpoint.keep=9"]
STREAMS = {
    "lag-fsdp": (True, []),
    "lag-ddp": (False, [LORA, *FILTERED[:3], "algorithm.minibatches=1"]),
}
EVAL = ["eval", "base-0", "sums.csv", "--samples", "2", "--max-new-tokens", "4"]


@pytest.fixture(autouse=True)
def files(in_a_fresh_folder):
    Path("sums.csv").write_text("problem,answer\n1+1=,2\n10+23=,33\n4+4=,8\n100+201=,301\n")
    Path("one.csv").write_text("problem,answer\n2+5=,7\n")
    Path("picky.py").write_text(
        "import os\n"
        "def infinite_on_one_rank(inputs):\n"
        "    return inputs.logprobs + (float('inf') if os.environ['RANK'] == '1' else 0)\n"
        "def picky(completion_ids, answer):\n"
        "    return [ids[0] / 256 * (gold == '33') for ids, gold in zip(completion_ids, answer)]\n"
    )


def launch(config, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--config_file", CONFIGS / config, "--main_process_port", str(port)]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"output": "launched", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    launcher = forks.start(forks.module, "accelerate.commands.launch", *options, *arguments, **settings)
    try:
        assert forks.exit_codes([launcher]) == [0], Path("launched").read_text()
    finally:
        # After a deadlock, the launcher stops its workers.
        launcher.terminate()


def test_two_ranks_train_evaluate_and_resume_as_one_process_does(recipe):
    """One test, so that the ranks start once however tests are spread over workers."""
    plan = []
    for name, (shards, overrides) in CASES.items():
        plan.append(
            (shards, str(recipe), [*UNEVEN, *overrides, f"out={name}", "steps=2", "checkpoint.every=1"])
        )
    resumed = ("grpo", "ppo-lora", "ddp-ppo")
    for name in resumed:
        shards, overrides = CASES[name]
        plan += [
            (shards, str(recipe), [*UNEVEN, *overrides, f"out={name}-halves", f"steps={n}"]) for n in (1, 2)
        ]
    stage = ["from=ppo-lora/checkpoints/step-1", "out=ppo-lora-stage", "steps=2"]
    plan.append((True, str(recipe), [*UNEVEN, *CASES["ppo-lora"][1], *stage]))
    for name, overrides in ONE_STEP.items():
        plan += [(shards, str(recipe), [*overrides, f"out={name}-{shards}"]) for shards in (True, False)]
    plan += [(shards, str(recipe), [*LAGGED, *own, f"out={name}"]) for name, (shards, own) in STREAMS.items()]
    for rank, scale in enumerate((0.1, 0.2)):
        make_policy(TINY_MISTRAL | {"initializer_range": scale}).save(Path(f"base-{rank}"))
        # A plain model, since a run would take its own copy of one that rlmath saved.
        Path(f"base-{rank}/rlmath.json").unlink()
    plan.append((False, str(recipe), [*UNEVEN, LORA, "model.path=base-RANK", "out=unlike"]))
    plan.append(
        (True, str(recipe), [*UNEVEN, "algorithm.loss=picky.py:infinite_on_one_rank", "steps=1", "out=inf"])
    )
    Path("plan.json").write_text(json.dumps({"eval": [*EVAL, "--out", "eval"], "train": plan}))
    launch("fsdp2.yaml", "--num_processes", "2", "-m", "tests.parallel.ranks", "plan.json")
    assert "FutureWarning" not in Path("launched").read_text()

    for name, (shards, overrides) in CASES.items():
        alone = observed_train(recipe, [*UNEVEN, *overrides, f"out={name}-alone", "steps=2"])
        assert_same_metrics(name, alone)
        assert "eval/one/accuracy" in metrics(name)[2]
        assert any(row["grad_norm"] > 0 for row in metrics(name)[1:])
        check_gradients(name, alone)
        check_shares(name, alone, shards)
        if name in ("ppo-lora", "ddp-ppo", "ppo-empty"):
            check_resumes_on_one(recipe, name, alone, [*UNEVEN, *overrides])

    torch.testing.assert_close(weights("ppo-lora-stage"), weights("ppo-lora"), rtol=0, atol=0)
    for name in resumed:
        assert metrics(f"{name}-halves", timings=False)[2] == metrics(name, timings=False)[2]
        torch.testing.assert_close(weights(f"{name}-halves"), weights(name), rtol=0, atol=0)

    first, second = (seen("grpo", rank)["passes"] for rank in (0, 1))
    assert first[0] > second[0] > 0
    assert 0 in seen("grpo-lora-filtered", 0)["passes"] + seen("grpo-lora-filtered", 1)["passes"]
    assert not any(seen("ppo-empty", 1)["passes"] + seen("ddp-lora-empty", 1)["passes"])

    # The gradient is finite there, and neither optimizer has taken a step.
    assert metrics("inf")[1]["grad_norm"] > 0
    assert [seen("inf", rank)["rows"]["optimizer"] for rank in (0, 1)] == [{}, {}]

    check_streams(recipe)
    check_warm_starts(recipe)
    check_bf16(recipe)
    check_eval()
    for rank in (0, 1):
        (error,) = seen(".", rank)["errors"]
        assert error.startswith("Processes 0 and 1 have different base weights")
        assert not seen(".", rank)["still_connected"]


def check_streams(recipe):
    def groups(folder):
        files = Path(folder).glob("rollouts/*/rollouts.jsonl")
        return sorted(json.loads(line)["group"] for file in files for line in file.read_bytes().splitlines())

    for name, (_, own) in STREAMS.items():
        # One process takes over what both had in flight.
        shutil.copytree(name, f"{name}-on-one", ignore=shutil.ignore_patterns("step-3", "step-4", "model"))
        train(recipe, [*LAGGED, *own, f"out={name}-on-one"])
        for folder in (name, f"{name}-on-one"):
            assert groups(folder) == sorted([*range(12)] * 4)
            assert max(row["lag/max"] for row in metrics(folder)[1:]) in (1, 2)
        assert max(row.get("logprob_gap/max", 0) for row in metrics(name)) < 1e-4
    assert len(list(Path("lag-fsdp/checkpoints/step-2").glob("in_flight-*"))) == 2
    # Neither process stops at its own share: both decode for as long as the slower one needs.
    first, second = (seen("lag-fsdp", rank)["decodes"] for rank in (0, 1))
    assert first == second and first["0"] > 0


def check_warm_starts(recipe):
    """Each step sees all the data, so one process with twice the batch is the oracle."""
    for name in ("warm", "warm-lora"):
        alone = observed_train(recipe, [*ONE_STEP[name], "warm_start.batch_size=4", f"out={name}-alone"])
        expected = flat(weights(alone, "warm_start"))
        for folder in (f"{name}-True", f"{name}-False"):
            check_gradients(folder, alone)
            assert relative_error(flat(weights(folder, "warm_start")), expected) < 1e-4
            assert_same_metrics(folder, alone)
    # DDP sends the adapter for the warm start and again for RL, and never the frozen weights.
    assert seen("warm-lora-False", 0)["broadcast"] == [len(flat(weights("warm-lora-alone")))] * 2


def check_bf16(recipe):
    for name in ("bf16", "bf16-lora"):
        alone = observed_train(recipe, [*ONE_STEP[name], f"out={name}-alone"])
        wanted, gradient = metrics(alone)[1], flat(gradients(alone))
        for folder in (f"{name}-True", f"{name}-False"):
            row = metrics(folder)[1]
            assert row["reward/mean"] == pytest.approx(wanted["reward/mean"])
            # In fp32, the sampler's log-probs are within 1e-4 of the learner's.
            assert 1e-4 < row["logprob_gap/max"] < 0.05
            # Each micro-batch's gradient is rounded to bf16, and two ranks cut other micro-batches.
            assert relative_error(flat(gradients(folder)), gradient) < 2**-7
            assert {tensor.dtype for tensor in weights(folder).values()} == {torch.float32}


def check_eval():
    app([*EVAL, "--out", "eval-alone"], standalone_mode=False)
    assert Path("eval/sums.jsonl").read_bytes() == Path("eval-alone/sums.jsonl").read_bytes()
    assert [seen(".", rank)["timeout"] for rank in (0, 1)] == [2 * 3600] * 2


def test_a_process_group_that_the_caller_made_is_left_to_the_caller(exit_handlers):
    make_group()
    with join_processes():
        pass
    assert is_connected_after(exit_handlers)


@pytest.mark.parametrize("failures", [[False], [False, False], [True, False], [True], [False, True]], ids=str)
def test_our_own_group_is_destroyed_at_exit_unless_the_last_call_failed(exit_handlers, failures):
    for fails in failures:
        with suppress(ZeroDivisionError), join_processes():
            if not dist.is_initialized():
                make_group()
            if fails:
                raise ZeroDivisionError
        assert dist.is_initialized()
    assert is_connected_after(exit_handlers) == failures[-1]


@pytest.mark.parametrize("chosen", [{}, {"NCCL_GRAPH_REGISTER": "1"}], ids=["default", "chosen"])
def test_nccl_registers_no_tensors_of_a_graph_unless_the_user_asks(exit_handlers, chosen):
    with patch.dict(os.environ):
        os.environ.pop("NCCL_GRAPH_REGISTER", None)
        os.environ.update(chosen)
        with join_processes():
            assert os.environ["NCCL_GRAPH_REGISTER"] == ("1" if chosen else "0")


@pytest.fixture
def exit_handlers(monkeypatch):
    handlers = set()
    fake = SimpleNamespace(register=handlers.add, unregister=handlers.discard)
    monkeypatch.setattr("rlmath.parallel.processes.atexit", fake)
    yield handlers
    if dist.is_initialized():
        dist.destroy_process_group()


def make_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def is_connected_after(exit_handlers):
    for handler in exit_handlers:
        handler()
    return dist.is_initialized()


def check_resumes_on_one(recipe, name, alone, overrides):
    shutil.copytree(name, f"{name}-on-one", ignore=shutil.ignore_patterns("step-2", "model"))
    assert_same_metrics(train(recipe, [*overrides, f"out={name}-on-one", "steps=2"]), alone)
    for file in Path(name, "checkpoints/step-2").glob("*optimizer.safetensors"):
        state = load_file(f"{name}-on-one/checkpoints/step-2/{file.name}")
        torch.testing.assert_close(state, load_file(file), rtol=1e-3, atol=1e-6)


@pytest.mark.gpu
def test_fsdp2_trains_and_resumes_on_a_gpu(recipe, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    overrides = [f"model.config={json.dumps(WIDE_KIMI)}", "model.dtype=bfloat16", WARM_START, *PPO]
    overrides += ["optimizer.learning_rate=1e-4", "learner.activation_checkpointing=true"]
    for steps in (2, 3):
        launch(
            "fsdp2.yaml",
            "--num_processes",
            "1",
            "-m",
            "rlmath",
            "train",
            recipe,
            *overrides,
            f"steps={steps}",
        )
    output = Path("launched").read_text()
    assert "on cuda:0" in output and "with FSDP2" in output and "Resuming from step 2" in output
    rows = metrics("run")
    assert [row["step"] for row in rows] == [0, 1, 2, 3]
    assert all(row["critic/grad_norm"] > 0 and row["logprob_gap/mean"] < 0.05 for row in rows[1:])
    assert all(row["grad_norm"] > 0 and row["kl/reference"] > 0 for row in rows[2:])
    assert not torch.equal(flat(weights("run")), flat(weights("run", "checkpoints/step-2")))


@pytest.mark.parametrize(
    ("config", "processes", "fsdp"),
    [("single-gpu", 1, False), ("ddp", 8, False), ("fsdp2", 8, True), ("multi-node", 32, True)],
)
def test_accelerate_reads_the_shipped_configs(config, processes, fsdp):
    arguments = launch_command_parser().parse_args(["--config_file", f"{CONFIGS / config}.yaml", "script"])
    arguments, *_ = _validate_launch_command(arguments)
    assert (arguments.num_processes, arguments.use_fsdp, arguments.multi_gpu) == (
        processes,
        fsdp,
        config == "ddp",
    )


def test_the_fit_check_counts_shards(data_dir, monkeypatch):
    source = resolve_model(ModelSpec(path=str(data_dir / "kimi_linear"), random_weights=True))
    monkeypatch.setattr("rlmath.model.memory.free_memory", lambda device: 79 * GIB)

    def check(lora=None, **footprint):
        check_loadable(source, lora, torch.bfloat16, torch.device("meta"), footprint=Footprint(**footprint))

    check(shards=16, peers=8)
    check(LoraSpec(), shards=8, peers=8)
    with pytest.raises(UserError, match=r"need 91\.5 GiB .* shard it over more processes"):
        check(shards=8, peers=8)
    with pytest.raises(UserError, match=r"need 94\.8 GiB"):
        check(shards=16, peers=8, reference=True, critic=True)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed is not supported"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "Set fsdp_version: 2"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"}, "Offloading is not supported"),
    ],
)
def test_launch_settings_that_would_be_ignored_are_refused(recipe, environment, message, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        train(recipe)
