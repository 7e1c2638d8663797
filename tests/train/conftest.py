import pytest
import yaml

from tests.helpers import TINY_KIMI


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture
def recipe(tmp_path, request):
    """A few seconds of training, with a reward that random weights can earn."""
    settings = {
        "out": "run",
        "steps": 4,
        "model": {"config": TINY_KIMI | {"eos_token_id": list(range(30))}},
        "data": {"train": "arithmetic", "instruction": ""},
        "rollout": {"prompts": 3, "samples": 4, "max_new_tokens": 6},
        "algorithm": {"kl_coef": 0.1},
        "optimizer": {"learning_rate": 1e-3},
        "rewards": f"{request.config.rootpath}/scripts/smoke_reward.py:even_tokens",
        "eval": {"benchmarks": "arithmetic_test", "limit": 5, "samples": 2, "every": 3},
        "checkpoint": {"every": 2},
    }
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "tiny.yaml"
