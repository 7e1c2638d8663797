"""Fixtures for the folders whose tests train."""

import pytest
import yaml

from tests.runs import write_recipe


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    # Drawing the report would take most of a tiny run's time.
    monkeypatch.setattr("rlmath.train.recorder.write_report", lambda *_: None)
    return write_recipe(tmp_path)


@pytest.fixture
def two_layers(recipe):
    """For tests that depth has no part in. One layer of each kind is left: KDA and dense, MLA and experts."""
    settings = yaml.safe_load(recipe.read_text())
    config = settings["model"]["config"]
    config |= {"num_hidden_layers": 2, "layer_types": config["layer_types"][:2]}
    recipe.write_text(yaml.safe_dump(settings))
