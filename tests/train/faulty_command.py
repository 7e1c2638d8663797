"""A command for test_failing_processes.py, in which the last process fails as FAULT says."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from rlmath import cli
from rlmath.errors import UserError
from rlmath.parallel import sentinel
from rlmath.parallel.failures import failing_together
from rlmath.parallel.processes import join_processes
from rlmath.run.folder import RunFolder
from rlmath.train.rescue import Rescue


def fail(fault):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "vanish":
        # With its sentinel, once that has been heard, and without closing a connection.
        time.sleep(5 * sentinel.POLL_SECONDS)
        os.killpg(0, signal.SIGSTOP)
    if fault == "disk":
        raise UserError("No room.")
    if fault == "exit":
        sys.exit("Gave up.")
    raise UserError("A mistake.") if fault == "mistake" else ZeroDivisionError("A bug.")


def wait(how):
    if how == "stuck":
        # As in a collective on a GPU, no handler runs. Nor does another thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, [sentinel.ABANDON])
        while True:
            ctypes.PyDLL(None).sleep(600)
    dist.barrier()


def app(prog_name):
    fault, how, place = os.environ["FAULT"].split()
    with join_processes() as state:
        dist.barrier()

        def work():
            return fail(fault) if state.is_last_process else wait(how)

        if place == "orphaned":
            with failing_together():
                Path(f"ready-{state.process_index}").touch()
                time.sleep(600)
        if place == "alone":
            work()
        if place == "together":
            failing_together()(work)()
        if place == "saving":
            save = failing_together()(lambda *_: state.is_last_process and fail(fault))
            rescue = Rescue(RunFolder(Path("run")), save)
            with rescue.updating(1, {}):
                pass
            with rescue.on_failure():
                save()
        # A failure that all have survived has no deadline, and is not blamed for a later one.
        try:
            with failing_together():
                if state.is_main_process:
                    raise UserError("Survived.")
        except UserError:
            time.sleep(sentinel.MEETING_SECONDS + 1)
        work()


def main(seconds):
    if os.getpgid(0) != os.getpid():
        os.setsid()
    limits = dict.fromkeys(["MEETING_SECONDS", "EXIT_SECONDS", "SILENCE_SECONDS"], seconds)
    with patch.multiple(sentinel, **limits), patch.object(cli, "app", app):
        cli.main()


if __name__ == "__main__":
    main(seconds=20)
