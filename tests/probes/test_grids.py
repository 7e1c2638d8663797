"""Choosing cells, running and resuming a grid, and reporting it."""

import math
from dataclasses import replace

import pytest
import torch

from rlmath.errors import UserError
from rlmath.probes import runner
from rlmath.probes.command import run_probes
from rlmath.probes.folder import Folder
from rlmath.probes.grids import GRIDS, Cell
from rlmath.probes.report import draw_figure, tabulate
from rlmath.probes.results import Result, best_result, ready_cells

TINY = replace(
    GRIDS["cpu"],
    tasks=("mqar",),
    mixers=("gdn", "mamba2"),
    lengths=(7, 10),
    learning_rates=(1e-3, 1e-2),
    tuning_length=7,
    curve_length=10,
    steps=4,
    eval_every=2,
    eval_batches=2,
    layers=1,
    head_dim=4,
)


def made_up(cell, status, *accuracy):
    return Result(cell, status, [100 * (n + 1) for n in range(len(accuracy))], list(accuracy), 1, "CPU")


def run(path, rounds=math.inf, grid=TINY):
    folder, asked = Folder(path, grid), []
    with folder.claim():
        runner.run_cells(folder, lambda: asked.append(1) or len(asked) <= rounds)
    return folder.results


def probe(out, name="cpu", steps=None, seed=0, minutes=None):
    return run_probes(name, steps, seed, minutes, out)


@pytest.fixture(autouse=True)
def keep_this_process_s_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize(("name", "count"), [("paper", 144), ("gpu", 63)])
def test_the_gpu_grids_cover_all_36_arms(name, count):
    results = {}
    while ready := ready_cells(GRIDS[name], results):
        results |= {cell: made_up(cell, "step limit", 0.5) for cell in ready}
    assert len(results) == count
    assert len({cell[:3] for cell in results}) == 36


@pytest.mark.parametrize(
    ("slow", "fast", "chosen"),
    [
        (("step limit", 0.7, 0.2), ("step limit", 0.5, 0.6), [1e-3]),
        (("step limit", 0.9), ("solved", 0.1, 0.99), [1e-2]),
        (("solved", 0.5, 1.0), ("solved", 0.99), [1e-2]),
        (("cut short", 0.5), ("solved", 0.5, 0.99), []),
        (("cut short", 0.5, 0.9), ("solved", 0.5, 0.99), [1e-2]),
    ],
    ids=["highest peak", "solved", "solved sooner", "not yet", "overtaken"],
)
def test_each_mixer_s_rate_is_chosen_at_the_tuning_length(slow, fast, chosen):
    cells = [Cell("mqar", "gdn", 7, rate) for rate in TINY.learning_rates]
    results = {cell: made_up(cell, *outcome) for cell, outcome in zip(cells, (slow, fast), strict=True)}
    longer = [cell for cell in ready_cells(TINY, results) if cell.length == 10]
    assert longer == [Cell("mqar", "gdn", 10, rate) for rate in chosen]


@pytest.mark.parametrize("concurrent", [1, 3])
def test_stopping_overtaken_rates_keeps_the_winner_of_running_each_alone(concurrent, tmp_path, monkeypatch):
    rates = (1e-2, 1e-5, 3e-2)
    grid = replace(
        TINY, mixers=("mamba2",), lengths=(7,), steps=60, eval_every=5, head_dim=8, solved_accuracy=0.3
    )
    alone = {}
    for rate in rates:
        alone |= run(tmp_path / str(rate), grid=replace(grid, learning_rates=(rate,)))
    assert [result.status for result in alone.values()] == ["solved", "step limit", "solved"]

    monkeypatch.setitem(runner.CONCURRENT_CELLS, "cpu", concurrent)
    monkeypatch.setattr(runner, "SAVE_SECONDS", 0)
    grid = replace(grid, learning_rates=rates)
    raced = run(tmp_path / "raced", grid=grid)
    arm = ("mqar", "mamba2", 7)
    assert best_result(grid, raced, *arm) == best_result(grid, alone, *arm)
    assert raced[Cell(*arm, 1e-5)].steps[-1] <= alone[Cell(*arm, 1e-2)].steps[-1] < grid.steps
    assert "unfinished" not in tabulate(grid, raced)
    assert not list(tmp_path.glob("raced/*.safetensors"))


def test_concurrent_cells_stopped_after_every_round_give_the_same_results(
    tmp_path, uninterrupted, monkeypatch
):
    monkeypatch.setitem(runner.CONCURRENT_CELLS, "cpu", 3)
    assert [result.status for result in run(tmp_path, rounds=1).values()] == ["cut short"] * 3
    for _ in range(5):
        assert len(list(tmp_path.glob("*.safetensors"))) <= 3
        results = run(tmp_path, rounds=1)
    assert len(results) == 6
    assert results == uninterrupted
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("harm", ["lost", "truncated", "foreign"])
def test_a_cell_without_its_state_starts_again(harm, tmp_path, uninterrupted, caplog, monkeypatch):
    monkeypatch.setattr(runner.logger, "handlers", [caplog.handler])
    (cell,) = run(tmp_path, rounds=1)
    folder = Folder(tmp_path, TINY)
    file = folder.state_file(cell)
    if harm == "lost":
        file.unlink()
    elif harm == "truncated":
        file.write_bytes(file.read_bytes()[:-9])
    else:
        folder.save_state(cell, {"history": torch.ones(1, 2)})
    assert run(tmp_path, rounds=2) == {cell: uninterrupted[cell]}
    assert "starts again" in caplog.text


def test_a_crash_keeps_the_last_periodic_state(tmp_path, uninterrupted, monkeypatch):
    monkeypatch.setattr(runner, "SAVE_SECONDS", 0)
    folder = Folder(tmp_path, TINY)
    with pytest.raises(StopIteration), folder.claim():
        runner.run_cells(folder, iter([True]).__next__)
    (cell,) = folder.results
    assert run(tmp_path, rounds=1) == {cell: uninterrupted[cell]}


def test_the_command_runs_within_its_budget_continues_and_redraws(tmp_path, uninterrupted, monkeypatch):
    monkeypatch.setitem(GRIDS, "cpu", TINY)
    assert "unfinished" in probe(tmp_path, minutes=1e-12)
    printed = probe(tmp_path)
    assert "unfinished" not in printed
    assert printed.startswith(tabulate(TINY, uninterrupted))
    (tmp_path / "accuracy.png").unlink()
    assert probe(tmp_path, minutes=0) == printed
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_shows_each_arm_s_best_rate_and_marks_what_is_unfinished():
    grid = GRIDS["gpu"]
    tuning = [
        made_up(Cell("stack", "gdn", 256, rate), "step limit", 100 * rate) for rate in grid.learning_rates
    ]
    cut = made_up(Cell("stack", "gdn", 1024, 1e-3), "cut short", 0.2, 0.4, 0.3)
    early = made_up(Cell("mqar", "kda", 256, 1e-4), "solved", 0.995)
    results = {result.cell: result for result in [*tuning, cut, early]}
    table = tabulate(grid, results)
    assert "| 10.0%, rate 0.001 " in table
    assert "| 40.0%, cut short at 300, rate 0.001 " in table
    assert "| 99.5%, solved at 100, rate 0.0001, other rates unfinished " in table
    assert table.count("not run") == 33

    panels = [
        {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
        for axes in draw_figure(grid, results).axes
    ]
    assert len(panels) == 6
    assert panels[2] == {
        "kda": [],
        "gdn": [[256, 0.1]],
        "mamba2": [],
        "unfinished": [[1024, 0.4]],
    }
    assert panels[5] == {"gdn": [[100, 0.2], [200, 0.4], [300, 0.3]], "unfinished": [[300, 0.3]]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "papr"}, "Did you mean 'paper'"),
        ({"name": "gpu"}, "needs a CUDA GPU"),
        ({"steps": 0}, "--steps"),
        ({"seed": 2**64}, "--seed"),
        ({"minutes": math.nan}, "--minutes must"),
        ({"name": "gpu", "minutes": 0}, "only redraws"),
    ],
)
def test_a_bad_argument_is_explained_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        probe(tmp_path / "out", **arguments)
    assert not list(tmp_path.iterdir())


def test_other_settings_and_a_second_process_are_refused(tmp_path):
    with Folder(tmp_path, GRIDS["cpu"]).claim(), pytest.raises(UserError, match="Another probe"):
        probe(tmp_path)
    before = (tmp_path / "results.json").read_bytes()
    with pytest.raises(UserError, match=r"steps was \d+, not 7; seed was 0, not 1"):
        probe(tmp_path, steps=7, seed=1)
    assert (tmp_path / "results.json").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "message"),
    [("results.json", "not a probe's"), ("accuracy.png", "would replace"), ("", "is a file")],
)
def test_someone_else_s_file_is_left_alone(name, message, tmp_path):
    file = tmp_path / "out" / name
    file.parent.mkdir(exist_ok=True)
    file.write_text('{"math500": {}}')
    with pytest.raises(UserError, match=message):
        probe(tmp_path / "out")
    assert file.read_text() == '{"math500": {}}'
