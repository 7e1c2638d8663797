"""Real SIGKILLs. Set RLMATH_KILLS for more of them in each case."""

import os
import random
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.forks import FORKS
from tests.run.victim import train_until_killed
from tests.runs import LORA, PPO, STREAMING, TWO_LAYERS, metrics

KILLS = int(os.environ.get("RLMATH_KILLS", "4"))
# Some steps have no checkpoint, and each save prunes an older one.
SETTINGS = [*TWO_LAYERS, "steps=5", "checkpoint.keep=1", "eval.limit=1"]


def attempt(recipe, overrides, seconds=600, place="", countdown=0):
    """Whether the run finished before it was killed."""
    process = FORKS.Process(target=train_until_killed, args=(recipe, overrides, place, countdown))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode == 0


def outcome(folder):
    files = [*folder.glob("model/*.safetensors"), *folder.glob("checkpoints/step-5/*.safetensors")]
    tensors = {
        (str(file.relative_to(folder)), name): tensor.numpy().tobytes()
        for file in files
        for name, tensor in load_file(file).items()
    }
    assert tensors
    samples = {str(file.relative_to(folder)): file.read_bytes() for file in folder.glob("*/step-*/*.jsonl")}
    return tensors, samples, metrics(folder, timings=False), sorted(os.listdir(folder / "checkpoints"))  # noqa: PTH208


@pytest.mark.parametrize(
    "overrides",
    [[], [LORA, *STREAMING], [*PPO, "algorithm.epochs=1", *STREAMING], [*PPO, "algorithm.epochs=1", LORA]],
    ids=["grpo", "grpo-lora-lag", "ppo-lag", "ppo-lora"],
)
def test_a_run_killed_at_random_moments_ends_as_one_left_alone(recipe, overrides):
    settings, chance = [*SETTINGS, *overrides], random.Random(str(overrides))
    assert attempt(recipe, [*settings, "out=alone"])
    expected = outcome(Path("alone"))
    assert [row["step"] for row in expected[2]] == [0, 1, 2, 3, 4, 5]

    kills, runs, span = (
        0,
        0,
        sum(v for row in metrics("alone") for k, v in row.items() if k.startswith("time/")),
    )
    while kills < KILLS:
        folder, runs = Path(f"run-{runs}"), runs + 1
        run = [*settings, f"out={folder}"]
        # Each run first dies inside its second save. After that, by the clock and at file operations in turn.
        assert not attempt(recipe, run, place="checkpoints/.step-4", countdown=chance.randint(3, 8))
        assert list(folder.glob("checkpoints/.step-4.*.partial"))
        kills += 1
        while kills < KILLS:
            by_clock = {"seconds": chance.uniform(0, 1.5 * span)}
            at_a_file = {"place": str(folder), "countdown": chance.randint(1, 150)}
            if attempt(recipe, run, **(by_clock if kills % 2 else at_a_file)):
                break
            kills += 1
        assert attempt(recipe, run)
        assert outcome(folder) == expected
