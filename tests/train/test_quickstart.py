import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlmath.cli import app

LORA = [
    "model.lora.targets=[q_proj,k_proj,v_proj,kv_b_proj,o_proj,gate_proj,up_proj,down_proj]",
    "optimizer.learning_rate=1e-3",
]
_SIZE = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
_PLAIN = {"intermediate_size": 128, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GDN = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_GDN |= {"linear_num_value_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_MLA = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
_MLA |= {"v_head_dim": 16, "num_key_value_heads": 4, "head_dim": 16}
_LING = {"layer_group_size": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
FAMILIES = {
    "llama": _PLAIN,
    "qwen2": _PLAIN,
    "qwen3": _PLAIN | {"head_dim": 16},
    "qwen3_5_text": _PLAIN | _GDN,
    # With its two routed experts, a token gets the width that the dense models have.
    "qwen3_5_moe_text": _GDN | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "bailing_hybrid": _PLAIN | _MLA | _EXPERTS | _LING,
}


def as_family(name):
    return [f"model.config={json.dumps({'model_type': name} | _SIZE | FAMILIES[name])}"]


@pytest.mark.parametrize(
    ("on_gpu", "overrides"),
    [
        pytest.param(False, [], id="cpu"),
        pytest.param(True, [], id="cuda-full", marks=pytest.mark.gpu),
        pytest.param(True, LORA, id="cuda-lora", marks=pytest.mark.gpu),
        pytest.param(True, [*LORA, "model.fp8_experts=true"], id="cuda-fp8", marks=pytest.mark.gpu),
        pytest.param(True, [*LORA, "model.experts=int4"], id="cuda-int4", marks=pytest.mark.gpu),
        *(pytest.param(True, as_family(name), id=f"cuda-{name}", marks=pytest.mark.gpu) for name in FAMILIES),
    ],
)
def test_rl_raises_held_out_accuracy_and_the_saved_model_keeps_it(on_gpu, overrides, monkeypatch):
    if on_gpu:
        monkeypatch.delenv("ACCELERATE_USE_CPU")
    # The evals along the way would change nothing that is checked here.
    command = [sys.executable, "-m", "rlmath", "train", "quickstart", "eval.every=150", *overrides]
    trained = subprocess.run(command, capture_output=True, text=True)
    assert trained.returncode == 0, trained.stderr
    output = trained.stdout
    rows = Path("runs/quickstart/metrics.jsonl").read_text().splitlines()
    before, after = (json.loads(rows[index])["eval/arithmetic_test/accuracy"] for index in (0, -1))
    assert after - before >= 0.15
    assert "Finished 150 steps." in output and "The run is" not in trained.stderr
    assert re.search(r"step \d+/150  reward \S+  length \d+  truncated \d+%  entropy \d", output)
    assert f"{before:.1%} before RL, {after:.1%} after" in output.splitlines()[-2]
    assert "runs/quickstart" in output.splitlines()[-1]

    scoring = "eval runs/quickstart/model arithmetic_test --samples=4 --max-new-tokens=8 --out=scores"
    assert CliRunner().invoke(app, scoring, catch_exceptions=False).exit_code == 0
    results = json.loads(Path("scores/results.json").read_text())["arithmetic_test"]
    assert results["accuracy"] == pytest.approx(after, abs=0.01)
    # An oracle for the verifier: on this task a right answer is a matter of spelling.
    samples = [json.loads(line) for line in Path("scores/arithmetic_test.jsonl").read_text().splitlines()]
    spelt_right = [sample["response"] == f"\\boxed{{{sample['gold']}}}" for sample in samples]
    assert len(samples) == 4 * results["problems"]
    assert results["accuracy"] == pytest.approx(sum(spelt_right) / len(samples), abs=0.01)
