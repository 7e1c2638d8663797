import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rlmath.errors import UserError
from rlmath.train import train
from tests.helpers import make_policy
from tests.runs import metrics


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=sums.jsonl"], "The file sums.jsonl does not exist"),
        (["warm_start={data: gone.csv, steps: 1}"], "The file gone.csv does not exist"),
        (["eval.benchmarks=[arithmetic_test, gone.jsonl]"], "The file gone.jsonl does not exist"),
        (["eval.benchmarks=math_500"], "Did you mean 'math500'?"),
        (["eval.benchmarks=[arithmetic, arithmetic]"], "Two benchmarks are named 'arithmetic'"),
        (["rewards=gone.py:reward"], "gone.py"),
        (["model.path=./gone"], "The model folder ./gone does not exist"),
        (["model.path=."], "has no config.json"),
        (["model.config.hiden_size=8"], "Did you mean 'hidden_size'?"),
        (["model.config.hidden_size=wide"], "hidden_size"),
        (["model.config.num_experts_per_tok=1"], "both 'num_experts_per_tok' and 'num_experts_per_token'"),
        (["model.config.num_attention_heads=0"], "must be positive"),
        (["model.config.vocab_size=10"], "The tokenizer has 262 tokens"),
        (["model.config.num_experts=1"], "num_experts_per_token"),
        (["model.config={model_type: qwen3, num_attention_heads: 4}"], "a multiple of num_key_value_heads"),
        (["rollout.prompts=100000000"], "100000"),
        (["model.config.num_experts=1000000000"], "The model is too large"),
        (["model.lora.targets=[gate_up_proj]"], "routed experts and the output head stay frozen"),
        (["model.lora.targets=[lm_head]"], "'lm_head' cannot take an adapter"),
        (
            ["data.train=arithmetic", "data.max_prompt_tokens=5"],
            "The longest has 8 tokens (arithmetic, row 1). Raise the limit",
        ),
        (["model.config.model_max_length=12"], "exceed the model's length limit of 12"),
        (["algorithm.loss=cliped"], "Did you mean 'clipped'?"),
        (["algorithm.advantage=gone.py:mine"], "There is no advantage file gone.py"),
        (["algorithm.name=kimi"], "Set data.ptx"),
        (["model.config={model_type: llama, first_k_dense_replace: 1}"], "'model.config.first_k_dense"),
        (["warm_start={data: tiny.csv, steps: 1, max_tokens: 4}"], "Raise warm_start.max_tokens"),
        (
            [
                "algorithm.ptx_coef=1",
                "data.ptx=tiny.csv",
                "data.max_prompt_tokens=10",
                "rollout.max_new_tokens=1",
            ],
            "Raise data.max_prompt_tokens or rollout.max_new_tokens",
        ),
        (["algorithm.minibatches=13"], "Lower algorithm.minibatches"),
    ],
)
def test_a_mistake_is_caught_before_any_weights_load(recipe, overrides, message, monkeypatch):
    monkeypatch.setattr("rlmath.model.policy.materialize", lambda *_: pytest.fail("loaded weights"))
    with pytest.raises(UserError, match=re.escape(message)):
        train(recipe, overrides)
    assert not Path("run").exists()


# The commands share one interpreter's imports. The hub's client would sleep for 23 seconds between retries.
EACH_IN_TURN = """
import sys, time
from rlmath.cli import main
time.sleep = lambda _: None
recipe, *overrides = sys.argv[1:]
for override in overrides:
    sys.argv[1:] = "train", recipe, override
    try:
        main()
    except SystemExit as stop:
        if override == overrides[-1]:
            raise
        print(stop.code, file=sys.stderr)
"""


def test_the_command_prints_one_line_and_no_traceback(recipe, tmp_path):
    messages = {
        "eval.evry=1": "Did you mean 'eval.every'?",
        "model.path=lab/model": "hub is unreachable",
        "eval.benchmarks=math500": "hub is unreachable",
    }
    with socket.socket() as hub:
        # Bound but not listening, so it refuses connections.
        hub.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", EACH_IN_TURN, recipe, *messages]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    for line, message in zip(result.stderr.splitlines(), messages.values(), strict=True):
        assert line.startswith("Error: ") and message in line


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("ran").resolve(),)


def test_a_model_folder_runs_neither_its_own_code_nor_a_pickle_s(recipe):
    make_policy().save(Path("base"))
    Path("base/rlmath.json").unlink()
    Path("base/custom.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w')\n")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    for file, auto_map in (
        ("config", classes),
        ("tokenizer_config", {"AutoTokenizer": ["custom.Tokenizer", None]}),
    ):
        path = Path(f"base/{file}.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": auto_map}))
    assert (train(recipe, ["model.path=base", "steps=1"]) / "model").exists()

    Path("base/model.safetensors").unlink()
    torch.save({"lm_head.weight": LeavesAMark()}, "base/pytorch_model.bin")
    with pytest.raises(UserError, match="Cannot load the weights"):
        train(recipe, ["model.path=base", "out=pickled"])
    assert not Path("ran").exists()


def test_data_with_no_answers_trains_unless_something_needs_them(recipe, monkeypatch):
    Path("open.csv").write_text("prompt\n" + "".join(f"Say {number}.\n" for number in range(5)))
    Path("mine.py").write_text(
        "def offered(completions, **columns):\n    return [float('answer' in columns)] * len(completions)\n"
        "def gold(completions, solution, **_): ...\n"
    )
    overrides = ["data.train=open.csv", "steps=1", "eval.benchmarks=[]"]
    needs = {
        "rewards=rlmath.rewards.accuracy:accuracy": "leave out the reward 'accuracy'",
        "rewards=rlmath.rewards.length:k15_length": "leave out the reward 'k15_length'",
        "rewards=mine.py:gold": "leave out the reward 'gold'",
        "data.preselect={samples: 2}": "leave out data.preselect",
        "warm_start={data: open.csv, steps: 1}": "--answer-column",
    }
    with monkeypatch.context() as patch:
        patch.setattr("rlmath.model.policy.materialize", lambda *_: pytest.fail("loaded weights"))
        for override, fix in needs.items():
            with pytest.raises(UserError, match=f"open.csv needs a column named answer .*{fix}"):
                train(recipe, [*overrides, override])
    train(recipe, [*overrides, "rewards=mine.py:offered"])
    assert metrics("run")[-1]["reward/offered"] == 0
