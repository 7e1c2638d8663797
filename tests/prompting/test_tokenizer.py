import base64
import json

import pytest
import tiktoken
import torch
from transformers import AutoConfig, AutoTokenizer

from rlmath.model.loading.source import resolve_model
from rlmath.model.policy import load_policy
from rlmath.prompting.chat import decode, encode_prompts, encode_texts, end_of_turn_id, make_prompt
from rlmath.prompting.tokenizer import byte_tokenizer, export_tokenizer
from rlmath.recipe.schema import ModelSpec
from rlmath.rollout.interface import Request, SamplingParams
from rlmath.rollout.sampler import Sampler
from tests.helpers import CPU, TINY_KIMI, cache_offline

EOS, IM_END = 163585, 163586


@pytest.fixture(scope="module")
def source(data_dir):
    return resolve_model(ModelSpec(config=TINY_KIMI, tokenizer=str(data_dir / "kimi_linear")))


def test_kimi_s_ids_are_tiktoken_s_also_after_an_export(source, data_dir, tmp_path):
    reference = json.loads((data_dir / "kimi_linear/tokenizer_reference.json").read_text())
    ranks = map(str.split, (data_dir / "kimi_linear/tiktoken.model").read_text().splitlines())
    moonshot = tiktoken.Encoding(
        "kimi",
        pat_str=reference["pattern"],
        mergeable_ranks={base64.b64decode(token): int(rank) for token, rank in ranks},
        special_tokens={},
    )
    rows = map(json.loads, (data_dir / "benchmarks/math500.jsonl").read_text().splitlines())
    real = [row[column] for row in rows for column in ("problem", "solution")]
    texts = [sample["text"] for sample in reference["samples"]] + real
    expected = [sample["ids"] for sample in reference["samples"]] + [moonshot.encode(text) for text in real]

    assert encode_texts(source.tokenizer, texts) == expected
    export_tokenizer(source.tokenizer, tmp_path)
    exported = AutoTokenizer.from_pretrained(tmp_path)
    assert encode_texts(exported, texts) == expected
    assert exported.all_special_ids == source.tokenizer.all_special_ids

    # Transformers 4.57 knows no TokenizersBackend, and takes `extra_special_tokens` for a dict.
    config, released = (
        json.loads((folder / "tokenizer_config.json").read_text())
        for folder in (tmp_path, data_dir / "kimi_linear")
    )
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in config
    assert set(config["additional_special_tokens"]) >= set(released["additional_special_tokens"])


def test_a_cached_tiktoken_model_loads_by_hub_id_offline(tmp_path, monkeypatch):
    """The files are those of Kimi's repository, with a vocabulary of the bytes and one merge."""
    folder = tmp_path / "files"
    AutoConfig.for_model("kimi_linear").save_pretrained(folder)
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab"]
    ranks = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(ranks))
    remote = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    config = {"tokenizer_class": "TikTokenTokenizer", "auto_map": remote}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    cache_offline(folder, "lab/kimi", tmp_path, monkeypatch)

    for spec in (ModelSpec(path="lab/kimi"), ModelSpec(config=TINY_KIMI, tokenizer="lab/kimi")):
        tokenizer = resolve_model(spec).tokenizer
        assert encode_texts(tokenizer, ["abc"]) == [[256, ord("c")]]
    tokenizer.save_pretrained(tmp_path / "saved")
    assert str(tmp_path) not in (tmp_path / "saved/tokenizer_config.json").read_text()


def test_kimi_s_prompt_is_the_template_s_and_no_more(source):
    (ids,) = encode_prompts(source.tokenizer, [[{"role": "user", "content": "1+1"}]])
    expected = "<|im_user|>user<|im_middle|>1+1<|im_end|><|im_assistant|>assistant<|im_middle|>"
    assert source.tokenizer.decode(ids) == expected
    assert end_of_turn_id(source.tokenizer) == IM_END


def test_both_of_kimi_s_end_ids_stop_a_rollout(source, data_dir, monkeypatch):
    # Converting these same files again would take five seconds.
    monkeypatch.setattr("rlmath.model.loading.source.load_tokenizer", lambda *_, **__: source.tokenizer)
    assert resolve_model(ModelSpec(path=str(data_dir / "kimi_linear"))).stop_ids == source.stop_ids
    for end in (EOS, IM_END):
        policy = load_policy(source, None, torch.float32, CPU, train=False)
        # A large constant in the residual stream, which only `end` listens to.
        policy.stock.model.embed_tokens.weight[:, 0] = 1000
        policy.stock.lm_head.weight[end, 0] = 100
        ((rollout,),) = Sampler(policy).sample([Request([1, 2, 3], 1, (0,))], SamplingParams(5))
        assert (rollout.tokens, rollout.stop_reason) == ([end], "stop")


def test_the_byte_tokenizer_loses_nothing_and_works_without_a_template():
    tokenizer, text = byte_tokenizer(), " √2 ≈ 1.41\n\t已知 \\boxed{x}"
    assert decode(tokenizer, encode_texts(tokenizer, [text])) == [text]
    tokenizer.chat_template = None
    prompt = make_prompt(tokenizer, [{"role": "user", "content": "1+1="}])
    assert decode(tokenizer, encode_prompts(tokenizer, [prompt])) == ["1+1=\n\n"]
