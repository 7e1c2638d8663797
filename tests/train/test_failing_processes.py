"""When one process fails, the others stop, and one message names the process and the cause."""

import re
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from rlmath.parallel import board, sentinel
from tests import forks
from tests.forks import exit_codes, without_a_launcher
from tests.runs import ROOT, TWO_LAYERS
from tests.train import faulty_command

CAUSES = {
    "bug": r"Traceback .*ZeroDivisionError: A bug\.",
    "mistake": r"Error: A mistake\.",
    "disk": r"Error: No room\.\nThe last finished step could not be saved: No room\.",
    "exit": r"Traceback .*SystemExit: Gave up\.",
    "kill": r"Error: It was killed, or it crashed\. [^\n]*",
    "vanish": r"Error: Its machine has not answered [^\n]*",
}


def printed(output="output"):
    """Without what gloo says on connecting."""
    return re.sub(r"(?m)^.*(\[Gloo\]|connected peer ranks).*\n|^\n", "", Path(output).read_text())


def test_the_deadlines_are_within_a_minute():
    assert max(sentinel.MEETING_SECONDS, board.SILENCE_SECONDS) + sentinel.EXIT_SECONDS < 60


def test_the_others_stop_and_one_message_is_all_that_is_printed():
    """All at once, since most of the time goes in waiting. Those that wait exit by themselves."""
    faults = ["bug waiting alone", "exit waiting alone", "kill waiting alone", "mistake waiting later"]
    faults += ["mistake stuck alone", "bug stuck together", "kill stuck alone", "vanish stuck alone"]
    faults += ["disk waiting saving"]
    with ExitStack() as stack:
        launches = [
            stack.enter_context(without_a_launcher(3, faulty_command.main, 4, output=fault, FAULT=fault))
            for fault in faults
        ]
        for fault, (*others, culprit) in zip(faults, launches, strict=True):
            assert exit_codes(others) == [-signal.SIGKILL if "stuck" in fault else 1] * 2, fault
            assert "vanish" in fault or exit_codes([culprit])[0] in (1, -signal.SIGKILL), fault
            message = printed(fault)
            assert re.fullmatch(rf"(?s)Process 2 of 3 failed\.\n{CAUSES[fault.split()[0]]}\n", message), fault
            assert message.count("Traceback") <= 1, fault


def test_processes_that_lose_their_launcher_stop_and_say_so():
    with without_a_launcher(2, faulty_command.main, 20, FAULT="none waiting orphaned") as processes:
        while len(list(Path().glob("ready-*"))) < 2 and all(process.is_alive() for process in processes):
            time.sleep(0.1)
        del processes.store
        assert exit_codes(processes) == [1, 1]
    assert "Process 0 of 2 failed.\nError: Its launcher has ended" in printed()


def test_a_mistake_that_every_process_finds_is_printed_once():
    with without_a_launcher(3, forks.module, "rlmath", "train", "missing.yaml") as processes:
        assert exit_codes(processes) == [1, 1, 1]
    assert re.fullmatch(r"Process \d of 3 failed\.\nError: .*missing\.yaml.*\n", printed())


def test_a_process_abandons_a_long_reward_to_save_with_the_one_that_failed(recipe):
    Path("mine.py").write_text(
        "import os, time\n"
        "def reward(completion_ids, trainer_state):\n"
        "    if trainer_state.global_step == 1:\n"
        "        time.sleep(9999) if os.environ['RANK'] == '0' else 1 / 0\n"
        "    return [ids[0] / 256 for ids in completion_ids]\n"
    )
    settings = [*TWO_LAYERS, "rewards=mine.py:reward", "eval.benchmarks=[]"]
    with without_a_launcher(2, forks.module, "rlmath", "train", recipe, *settings) as processes:
        assert exit_codes(processes) == [1, 1]
    before, message = printed().split("Process 1 of 2 failed.\n")
    assert re.search("(?s)Error: At step 2, reward 'reward' raised ZeroDivisionError.*Saved step 1", message)
    assert message.endswith("failed-step-2/rollouts.jsonl.\n") and not re.search(
        "Error|still running", before
    )
    assert Path("run/checkpoints/step-1").exists()


@pytest.mark.parametrize(
    ("launcher", "options", "fault", "root_cause"),
    [
        ("torch.distributed.run", "--standalone --nproc-per-node 2", "kill", "SIGKILL"),
        (
            "accelerate.commands.launch",
            "--multi_gpu --num_processes 2 --main_process_port 0",
            "bug",
            'See "Process 1 of 2 failed." above',
        ),
    ],
    ids=["torchrun", "accelerate"],
)
def test_the_launcher_reports_the_same_root_cause(launcher, options, fault, root_cause):
    arguments = [*options.split(), "-m", faulty_command.__name__]
    environment = {"FAULT": f"{fault} waiting alone", "PYTHONPATH": str(ROOT)}
    assert exit_codes([forks.start(forks.module, launcher, *arguments, output="output", **environment)]) == [
        1
    ]
    assert re.findall(rf"(?s)Process (\d) of 2 failed\.\n{CAUSES[fault]}\n", printed()) == ["1"]
    assert re.search(rf"(?s)Root Cause.*rank +: 1 .*{root_cause}", printed())
    assert printed().count(" of 2 failed.\n") == 1 and "RuntimeError" not in printed()
