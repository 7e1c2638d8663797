"""Real processes that start at once. Imports take most of a start, so one server makes them for all."""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from torch.distributed import TCPStore

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["rlmath.cli", "rlmath.train.launch", "transformers.models.kimi_linear.modeling_kimi_linear"]
)


def start(function, *arguments, output, **environment):
    """In the caller's folder and environment. It appends both its streams to the file `output`."""
    process = FORKS.Process(target=_run, args=(function, arguments, output, os.environ | environment))
    process.start()
    return process


class Processes(list):
    def __init__(self):
        self.store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@contextmanager
def without_a_launcher(count, function, *arguments, output="output", **environment):
    """Nothing signals these processes, just as a launcher cannot reach another machine's."""
    processes = Processes()
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(processes.store.port)}
    environment |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    for rank in map(str, range(count)):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(count)}
        processes.append(start(function, *arguments, output=output, **place, **environment))
    try:
        yield processes
    finally:
        for process in processes:
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()


def exit_codes(processes):
    for process in processes:
        process.join(600)
    return [process.exitcode for process in processes]


def module(name, *arguments):
    """As `python -m` runs it."""
    sys.argv = [name, *map(str, arguments)]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run(function, arguments, output, environment):
    os.environ.clear()
    os.environ.update(environment)
    with Path(output).open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    # Going through all that the imports made would take much of a short run's time.
    gc.freeze()
    function(*arguments)
