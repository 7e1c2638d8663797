import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlmath.errors import UserError
from rlmath.model.families.kimi_linear import KimiLayout
from rlmath.model.loading.weights import skeleton
from rlmath.recipe.schema import LoraSpec
from rlmath.run.export import export
from tests.helpers import TINY_KIMI, TINY_MISTRAL, make_policy, move_adapter, random_examples, stock_logprobs


def test_the_48b_shape_gets_the_released_names_shapes_dtypes_and_config(data_dir):
    config = AutoConfig.from_pretrained(data_dir / "kimi_linear")

    def kind(name, shape, dtype):
        return re.sub(r"\.\d+\.", ".N.", name), tuple(shape), str(dtype).removeprefix("torch.")

    ours = Counter(
        kind(name, t.shape, KimiLayout().dtype(name))
        for whole in skeleton(config).state_dict().items()
        for name, t in KimiLayout().parts(*whole, config)
    )
    rows = map(json.loads, (data_dir / "kimi_linear/tensors.jsonl").read_text().splitlines())
    assert ours == Counter(
        kind(row["name"], row["shape"], row["dtype"]) for row in rows for _ in range(row["count"])
    )

    written, released = (
        KimiLayout().config(config),
        json.loads((data_dir / "kimi_linear/config.json").read_text()),
    )
    del released["auto_map"], released["transformers_version"], written["transformers_version"]
    assert written == released


@pytest.mark.parametrize("config", [TINY_KIMI, TINY_MISTRAL], ids=["kimi", "mistral"])
def test_stock_transformers_loads_the_merged_model(config, monkeypatch):
    monkeypatch.setattr("rlmath.model.loading.released.SHARD_BYTES", 50_000)
    policy = make_policy(config, LoraSpec(rank=2), plain=True)
    move_adapter(policy)
    policy.save(Path("adapter"))

    report = export("adapter", Path("merged"))

    expected, examples = policy.adapter.merge_and_unload(), random_examples((5, 20))
    if config is TINY_KIMI:
        assert len(list(Path("merged").glob("*.safetensors"))) > 1
        for name, tensor in expected.state_dict().items():
            tensor.copy_(tensor.to(KimiLayout().dtype(name)))
    loaded = AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32)
    assert torch.equal(stock_logprobs(loaded, examples), stock_logprobs(expected, examples))
    tokenizer = json.loads(Path("merged/tokenizer_config.json").read_text())
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
    reported = float(re.search(r"by (\S+) on average", report)[1])
    assert 1e-4 < reported < 2e-2 if config is TINY_KIMI else reported < 1e-5
    with pytest.raises(UserError, match="already exists"):
        export("adapter", Path("merged"))
