import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rlmath.kernels
from benchmarks.shapes import SHAPES
from tests.helpers import needs_triton

pytestmark = needs_triton


def compiled_within_shared_memory(*options):
    output = subprocess.check_output([sys.executable, "-m", "tests.kernels.compiling", *options], text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert [k for k in kernels if k["shared_bytes"] > k["shared_limit"]] == []
    return {(k["file"].rpartition(".")[2], k["kernel"]) for k in kernels}


def test_the_kernels_of_4_bit_experts_compile_within_shared_memory():
    assert compiled_within_shared_memory("--experts-only", "sm_86") == {
        ("experts_step", "_project_kernel"),
        ("int4", "_widen_kernel"),
        ("grouped_product", "_grouped_kernel"),
    }


@pytest.mark.skipif(not os.environ.get("RLMATH_TEST_ALL_CARDS"), reason="RLMATH_TEST_ALL_CARDS is not set")
@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
def test_every_kernel_compiles_within_shared_memory(capability):
    launched = {
        (file.stem, kernel)
        for file in Path(rlmath.kernels.__file__).parent.rglob("*.py")
        for kernel in re.findall(r"def (\w*_kernel)\(\n", file.read_text())
        if (capability >= 89 or file.stem != "fp8") and (capability == 90 or file.parent.name != "kda_fused")
    }
    runs = [["--other-runs"], *(["--shape", shape] for shape in SHAPES)]
    assert set().union(*(compiled_within_shared_memory(*run, f"sm_{capability}") for run in runs)) == launched
