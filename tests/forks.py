"""Real processes that start at once. Imports take most of a start, so one server makes them for all."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["rlmath.cli", "rlmath.train.launch", "transformers.models.kimi_linear.modeling_kimi_linear"]
)


def start(function, *arguments, output, **environment):
    """In the caller's folder and environment. It appends both its streams to the file `output`."""
    process = FORKS.Process(target=_run, args=(function, arguments, output, os.environ | environment))
    process.start()
    return process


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
    function(*arguments)
