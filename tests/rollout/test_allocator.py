"""The engine under torch's expandable segments. They are set for a whole process, so each test starts one."""

import os
import subprocess
import sys

import pytest

from tests.runs import ROOT

pytestmark = pytest.mark.gpu

AFTER_USING_THE_GPU = """
import torch
from rlmath.model.memory import prefer_growing_segments

torch.zeros(1, device="cuda")
prefer_growing_segments()
large = torch.empty(2**28, device="cuda")
print(any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()))
"""

CLOSING_DURING_A_STEP = """
import torch
from rlmath.model.memory import prefer_growing_segments
from rlmath.rollout.interface import Group, Request, SamplingParams
from rlmath.rollout.sampler import Sampler
from tests.helpers import make_policy
from tests.model.families.configs import LLAMA

prefer_growing_segments()
request = Request([5, 6, 7], 2, (0,))
sampler = Sampler(make_policy(LLAMA | {"eos_token_id": None}, device=torch.device("cuda")))
engine = sampler.open(SamplingParams(12), [request])
engine.submit([Group(request)])
for _ in range(3):
    engine.step()
# With all else kept, only the graph's memory is handed back, while its next replay waits behind a sleep.
kept = dict(vars(engine.runner), graphs=None)
torch.cuda.empty_cache()
torch.cuda._sleep(2 * 10**9)
engine.step()
print(len(engine.runner.graphs), torch.cuda.current_stream().query())
engine.close()
torch.cuda.synchronize()
"""


def output_of(script, **variables):
    environment = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name} | variables
    return subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=ROOT, text=True)


@pytest.mark.parametrize(
    ("variables", "grows"), [({}, "True"), ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, "False")]
)
def test_segments_grow_unless_the_user_has_chosen(variables, grows):
    assert output_of(AFTER_USING_THE_GPU, **variables).strip() == grows


def test_a_step_that_is_still_running_keeps_its_memory_when_the_engine_closes():
    assert output_of(CLOSING_DURING_A_STEP).split() == ["1", "False"]
