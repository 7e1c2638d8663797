"""Four gloo ranks under FSDP2, as one machine or as two, with one process as their oracle."""

import json
import signal
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlmath.run.export import export
from rlmath.train import train
from tests.forks import exit_codes, without_a_launcher
from tests.helpers import TINY_KIMI, release
from tests.model.families.configs import FAMILIES, LING, LLAMA, QWEN35_MOE
from tests.parallel import four_ranks
from tests.parallel.comparing import assert_same_metrics, check_gradients, check_shares, flat, seen
from tests.parallel.ranks import observed_train
from tests.runs import LORA, PPO, STREAMING, TWO_LAYERS, metrics

FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "OMP_NUM_THREADS": "1"}
# Of three prompts, the last rank has none.
BRIEF = ["eval.benchmarks=[]", "rollout.max_new_tokens=4", "learner.micro_batch_tokens=24", "steps=1"]
PPO_AT_ONCE = [*PPO, "algorithm.critic.warmup_steps=0", "algorithm.epochs=1", "algorithm.minibatches=1"]
LAGGED = [*STREAMING, "rollout.max_new_tokens=8", "steps=2"]


def model(config, **changes):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return f"model.config={json.dumps(config | layers | changes)}"


# Each has its number of ranks to a machine.
CASES = {
    # Six experts, so that the ranks hold one or two.
    "kimi-lag": (4, [*TWO_LAYERS, *LAGGED]),
    "qwen-ppo": (2, [model(QWEN35_MOE), *PPO_AT_ONCE, "learner.activation_checkpointing=true"]),
    "int4-ppo-lag": (2, ["model.path=packed", LORA, *PPO_AT_ONCE, *LAGGED, "steps=1"]),
    # With three experts, only two ranks can be peers.
    "ling-fp8": (4, [model(LING, num_experts=3, n_group=1, topk_group=1), LORA, "model.experts=fp8"]),
    "llama": (4, [f"model.config={json.dumps(LLAMA)}", *PPO_AT_ONCE]),
}
DOOMED = [*BRIEF, *TWO_LAYERS, "steps=3", "checkpoint.every=1", "checkpoint.keep=1"]
LARGE = {"num_hidden_layers": 12, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}
SPARSE = (
    TINY_KIMI
    | LARGE
    | {"layer_types": ["full_attention"] * 12, "num_experts": 20, "moe_intermediate_size": 256}
)
DENSE = FAMILIES["qwen3_5"] | LARGE | {"layer_types": ["full_attention"] * 12, "intermediate_size": 4096}


def tensors_in(folder, stem=""):
    return {
        name: t for file in Path(folder).glob(f"{stem}*.safetensors") for name, t in load_file(file).items()
    }


def test_four_ranks_train_save_and_resume_as_one_process_does(recipe, monkeypatch):
    """One test, so that the ranks start once."""
    monkeypatch.setattr("rlmath.model.loading.released.SHARD_BYTES", four_ranks.LARGE_SHARD // 2)
    sizes = {"sparse": release(SPARSE, "sparse"), "dense": release(DENSE, "dense")}
    release(FAMILIES["kimi_linear"] | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}, "wide")
    export("wide", Path("packed"), int4=True)
    Path("packed/rlmath.json").unlink()

    cases = [(per_machine, [*BRIEF, *own, f"out={name}"]) for name, (per_machine, own) in CASES.items()]
    doomed = [*DOOMED, "out=doomed"]
    with without_a_launcher(4, four_ranks.train_cases, recipe, cases, doomed, **FSDP2) as ranks:
        assert exit_codes(ranks) == [1, 1, -signal.SIGKILL, 1], Path("output").read_text()

    for name, (per_machine, own) in CASES.items():
        check_case(recipe, name, [*BRIEF, *own], machines=2 if name == "ling-fp8" else 4 // per_machine)
    check_memory(sizes)
    check_kills(recipe, doomed)


def check_case(recipe, name, overrides, machines):
    alone = observed_train(recipe, [*overrides, f"out={name}-alone"])
    check_shares(name, alone, shards=True, machines=machines)
    assert not any(seen(name, 3)["passes"])
    assert all(row["logprob_gap/max"] < 1e-4 and row["grad_norm"] > 0 for row in metrics(name)[1:2])
    check_gradients(name, alone)
    if "lag" not in name:
        assert_same_metrics(name, alone)
    if LORA not in overrides and "lag" not in name:
        ours, theirs = (AutoModelForCausalLM.from_pretrained(f"{run}/model") for run in (name, alone))
        assert ours.config.to_diff_dict() == theirs.config.to_diff_dict()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-4)
        for stem in ("optimizer", "critic"):
            ours, theirs = (tensors_in(f"{run}/checkpoints/step-1", stem) for run in (name, alone))
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-4)


def check_memory(sizes):
    two_shards = 2 * four_ranks.LARGE_SHARD
    for rank in range(4):
        peaks = json.loads(Path(f"memory-{rank}.json").read_text())
        assert peaks.pop("export", 0) < two_shards
        for label, peak in peaks.items():
            # A quarter of the model, in fp32.
            share = sizes[label]
            assert 0.9 * share < peak < share + two_shards < 0.7 * 4 * share, label
    for name in sizes:
        assert len(list(Path(f"{name}-saved").glob("*.safetensors"))) > 4
    for name in four_ranks.EXPORTS:
        ours, theirs = tensors_in(f"{name}-exported"), tensors_in(name.removesuffix("-saved"))
        assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def check_kills(recipe, doomed):
    """The third rank of four died in a save. Then the first of two does, and one process ends the run."""

    def saved():
        return sorted(path.name[:7] for path in Path("doomed/checkpoints").iterdir())

    assert saved() == ["step-1"]
    with without_a_launcher(
        2, four_ranks.go_on_as_two, recipe, doomed, LOCAL_WORLD_SIZE="2", **FSDP2
    ) as ranks:
        assert exit_codes(ranks) == [-signal.SIGKILL, 1], Path("output").read_text()
    assert saved() == [".step-3", "step-2"]
    resumed, alone = train(recipe, doomed), train(recipe, [*DOOMED, "out=spared"])
    assert_same_metrics(resumed, alone)
    for stem in ("model", "optimizer"):
        ours, theirs = (flat(tensors_in(run / "checkpoints/step-3", stem)) for run in (resumed, alone))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
