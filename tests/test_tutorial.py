"""Follows docs/tutorial.md, block by block, and checks what the page says of the results."""

import re
import shlex
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from typer.testing import CliRunner

from rlmath.cli import app
from rlmath.report.differences import compare
from rlmath.report.runs import read_runs
from rlmath.report.seeds import group_seeds
from tests.run_fixtures import in_a_fresh_folder  # noqa: F401
from tests.runs import ROOT, metrics

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def follow_the_page():
    """Returns what each command printed. A block of text quotes the command before it."""
    printed = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(block, {})
        elif language == "yaml":
            Path(re.search(r"Save this as `(.*?)`", PAGE)[1]).write_text(block)
        elif language == "text":
            assert printed[-1].startswith(block)
        else:
            for program, *arguments in map(shlex.split, block.splitlines()):
                # The last command draws all the runs' curves, which the others would draw a dozen times.
                no_charts = patch("rlmath.report.draw_charts", return_value={})
                with nullcontext() if arguments[0] == "report" else no_charts:
                    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert (program, result.exit_code) == ("rlmath", 0), result.output
                printed.append(result.stdout)
    return printed


def test_the_tutorial_does_what_it_says():
    _, trained, slow, fast, *_, compared = follow_the_page()

    rows = metrics("runs/larger")
    before, after = (rows[step]["eval/held_out/accuracy"] for step in (0, 30))
    assert 0.45 < before < 0.65 and after > before + 0.05
    assert "Finished 30 steps." in trained and f"{before:.1%} before RL, {after:.1%} after" in trained
    page = Path("runs/larger/report.html").read_text(encoding="utf-8")
    assert re.findall(r"Step (\d+) ·", page) == ["30", "20", "10"] and "advantage" in page

    assert "Finished 50 steps." in slow and "The run is diverging" in fast
    assert Path("compare.html").read_text(encoding="utf-8").count("The run is diverging") == 1
    branches = read_runs([Path("runs/slow"), Path("runs/fast")])
    for branch in branches:
        assert branch.metrics[:31] == rows and list(branch.curve("reward/mean")) == list(range(51))
        curves = [[(e.step, e.protocol["top_p"]) for e in evals] for evals in branch.evals.values()]
        assert curves == [[(step, top_p) for step in (0, 30, 50)] for top_p in (1, 0.95)]

    differences = compare(group_seeds(branches))
    assert len(differences) == 2
    for difference in differences:
        assert difference.estimate.high < -0.2 and difference.describe() in compared
        assert difference.estimate.as_points() in Path("compare.html").read_text(encoding="utf-8")
