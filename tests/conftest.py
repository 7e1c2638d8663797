import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState

from tests.kernels.interpreter import use_interpreter

if not torch.cuda.is_available():
    use_interpreter()
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
modules_when_frozen = 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_unconfigure():
    # Triton would report its frozen objects as leaks.
    gc.unfreeze()


@pytest.fixture(autouse=True)
def frozen_imports():
    """The libraries hold a million objects, and each full collection would spend half a second on them."""
    global modules_when_frozen
    if len(sys.modules) > modules_when_frozen + 100:
        gc.collect()
        gc.freeze()
        modules_when_frozen = len(sys.modules)


@pytest.fixture(autouse=True)
def fresh_accelerate_state():
    """Accelerate keeps the first device that it is given for the life of the process."""
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a user's file adds its folder, in which a later test would find modules."""
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture(scope="session")
def data_dir():
    """The folder of reference data (benchmarks/, train/, verifier/, kimi_linear/), which is not shipped."""
    folder = os.environ.get("RLMATH_TEST_DATA")
    if not folder:
        pytest.skip("RLMATH_TEST_DATA does not name the reference data")
    return Path(folder).resolve()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
