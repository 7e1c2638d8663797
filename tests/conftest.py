import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_dir():
    """The folder of reference data (benchmarks/, train/, verifier/, kimi_linear/), which is not shipped."""
    folder = os.environ.get("RLMATH_TEST_DATA")
    if not folder:
        pytest.skip("RLMATH_TEST_DATA does not name the reference data")
    return Path(folder).resolve()
