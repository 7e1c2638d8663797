"""The engine alone, and inside TRL. The stock Transformers model is the oracle of both."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import ProcessorMixin
from trl import GRPOConfig, GRPOTrainer

from rlmath.engine import Engine
from rlmath.errors import UserError
from rlmath.prompting.tokenizer import byte_tokenizer
from rlmath.trl import rollout_func
from tests.helpers import TINY_KIMI, TINY_MISTRAL, Example, make_policy, stock_logprobs
from tests.model.families.configs import FAMILIES, LLAMA, QWEN35
from tests.model.families.test_layouts import write_release

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the tolerances are those of fp32")

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL_KIMI = TINY_KIMI | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "eos_token_id": list(range(30)),
    "model_max_length": 40,
}
CHAT = [{"role": "user", "content": "1+2="}]


@pytest.fixture
def policy(request, tmp_path, monkeypatch):
    """Saved in model/."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    policy = make_policy(getattr(request, "param", SMALL_KIMI))
    policy.save(tmp_path / "model")
    return policy


def test_the_engine_samples_the_stock_model_from_each_form_of_prompt(policy):
    engine = Engine("model")
    ids = engine.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    groups = engine.generate(["1+2=", CHAT, ids], samples=4, max_new_tokens=6, temperature=0.7, seed=0)
    completions = [completion for group in groups for completion in group]
    assert list(map(len, groups)) == [4, 4, 4]
    expected = stock_logprobs(policy.stock, [Example(ids, c.token_ids) for c in completions], 0.7)
    assert [p for c in completions for p in c.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)
    assert {c.truncated for c in completions} == {True, False}
    for completion in completions:
        assert completion.truncated == (completion.token_ids[-1] not in policy.source.stop_ids)
        assert completion.text == engine.tokenizer.decode(completion.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("policy", FAMILIES.values(), ids=FAMILIES, indirect=True)
def test_the_engine_samples_each_family(policy):
    (completions,) = Engine("model").generate([[5, 6, 7]], samples=2, max_new_tokens=4, seed=0)
    expected = stock_logprobs(policy.stock, [Example([5, 6, 7], c.token_ids) for c in completions])
    assert [p for c in completions for p in c.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_only_a_seed_makes_the_engine_repeat_itself(policy):
    engine = Engine("model")
    a, b, c, d = (engine.generate(["?"], samples=3, max_new_tokens=4, seed=s) for s in (1, 1, None, None))
    assert a == b != c != d


def test_the_engine_explains_a_mistake(policy):
    engine = Engine("model")
    for prompts, settings, message in [
        ("1+2=", {}, "prompts is a list"),
        (CHAT, {}, r"prompts\[0\] must be text"),
        (["?", [10**6]], {}, r"prompts\[1\] must hold .* ids below"),
        (["?"], {"top_p": 0}, "top_p must be above 0"),
        (["?" * 40], {}, "length limit of 40"),
    ]:
        with pytest.raises(UserError, match=message):
            engine.generate(prompts, max_new_tokens=2, **settings)


def make_trainer(rollout, prompts=("1+2=", "30+4="), lora=None, processor=None, **settings):
    args = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 2, "bf16": False}
    args |= {"max_completion_length": 4, "temperature": 0.8, "learning_rate": 0.02, "save_strategy": "no"}
    return GRPOTrainer(
        model="model",
        train_dataset=Dataset.from_dict({"prompt": list(prompts)}),
        rollout_func=rollout,
        reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
        peft_config=lora,
        processing_class=processor,
        args=GRPOConfig(use_cpu=True, **args | settings),
    )


@pytest.mark.parametrize(
    ("policy", "prompts", "lora"),
    [
        (SMALL_KIMI, [CHAT, [{"role": "user", "content": "30+4="}]], None),
        (SMALL_KIMI, ["1+2=", "30+4="], LoraConfig(target_modules=["q_proj", "kv_b_proj"], lora_dropout=0.5)),
        (TINY_MISTRAL, ["1+2=", "30+4="], None),
        (LLAMA, ["1+2=", "30+4="], LoraConfig(target_modules=["q_proj", "v_proj"], use_dora=True)),
        (QWEN35, ["1+2=", "30+4="], LoraConfig(target_modules=["q_proj"], modules_to_save=["q_norm"])),
        *((config, ["1+2=", "30+4="], None) for config in FAMILIES.values()),
    ],
    ids=["kimi", "kimi-lora", "mistral", "llama-dora", "qwen3_5-norms", *FAMILIES],
    indirect=["policy"],
)
def test_trl_gets_one_sample_a_prompt_from_its_current_weights(policy, prompts, lora):
    moved = []

    def checked(prompts, trainer):
        output = rollout_func(prompts, trainer)
        assert all(module.training for module in trainer.model.modules())
        assert output["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        assert output["completion_ids"][0] != output["completion_ids"][1]
        examples = list(map(Example, output["prompt_ids"], output["completion_ids"]))
        reported = torch.tensor([p for row in output["logprobs"] for p in row])
        torch.testing.assert_close(
            reported, stock_logprobs(trainer.model.eval(), examples, 0.8), atol=1e-4, rtol=0
        )
        trainer.model.train()
        moved.append((reported - stock_logprobs(policy.stock, examples, 0.8)).abs().max() > 0.01)
        return output

    make_trainer(checked, prompts, lora).train()
    assert moved == [False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repetition_penalty": 1.1}, "does not support repetition_penalty"),
        ({"lora": LoraConfig(target_modules=["q_proj"], use_dora=True)}, "takes plain LoRA"),
        ({"lora": LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[1])}, "takes plain LoRA"),
    ],
)
def test_a_setting_that_the_engine_would_ignore_is_refused(policy, settings, message):
    with pytest.raises(UserError, match=message):
        rollout_func(["?"], make_trainer(rollout_func, **settings))


class Processor(ProcessorMixin):
    """What TRL loads for a model with a vision tower, less the parts that need torchvision."""

    def __init__(self, tokenizer, chat_template):
        super().__init__(tokenizer, chat_template=chat_template)


def test_a_processor_gives_trl_s_own_prompts_and_an_image_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    write_release(QWEN35, Path("model"))
    processor = Processor(byte_tokenizer(), "Q: {{ messages[0].content[0].text }}")
    trainer = make_trainer(rollout_func, processor=processor)
    for prompts in ([CHAT], ["1+2="]):
        assert rollout_func(prompts, trainer)["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
    with pytest.raises(UserError, match="only text"):
        rollout_func([[{"role": "user", "content": [{"type": "image"}]}]], trainer)


def test_trl_s_rewards_get_the_reasoning_tag_that_the_template_wrote(policy):
    trainer, seen = make_trainer(rollout_func, [CHAT] * 2, max_steps=1), []
    trainer.chat_template = "{{ messages[0].content }}<think>"
    trainer.reward_funcs = [lambda rlmath_completions, **_: seen.extend(rlmath_completions) or [0.0] * 4]
    trainer.train()
    assert [text[:7] for text in seen] == ["<think>"] * 4


def test_the_examples_run(policy, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "model", "1"])
    runpy.run_path(str(EXAMPLES / "engine.py"))
    assert [line[:6] for line in capsys.readouterr().out.split("\n")[:-1]] == ["12+34="] * 4 + ["58+67="] * 4
    logged = runpy.run_path(str(EXAMPLES / "trl_grpo.py"))["trainer"].state.log_history[-1]
    assert logged["step"] == 1 and logged["rewards/accuracy/mean"] == 0
