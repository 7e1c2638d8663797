"""A grid's results as a table, and as the six panels of the paper's Figure 4."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from rlmath.probes.grids import MIXERS, TASKS, Grid
from rlmath.probes.results import Results, best_result, is_settled

_UNFINISHED: dict[str, Any] = {"label": "unfinished", "marker": "x", "linestyle": "none", "zorder": 3}


def tabulate(grid: Grid, results: Results) -> str:
    """In Markdown."""
    rows = [["Task", "Length", *(MIXERS[mixer] for mixer in grid.mixers)]]
    rows += [
        [TASKS[task], str(length), *(_entry(grid, results, task, mixer, length) for mixer in grid.mixers)]
        for task in grid.tasks
        for length in grid.lengths
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _entry(grid: Grid, results: Results, task: str, mixer: str, length: int) -> str:
    best = best_result(grid, results, task, mixer, length)
    if best is None:
        return "not run"
    notes = [f"{best.peak:.1%}"]
    if best.status != "step limit":
        notes.append(f"{best.status} at {best.steps[-1]}")
    if len(grid.learning_rates) > 1:
        notes.append(f"rate {best.cell.learning_rate:g}")
    if best.finished and not is_settled(grid, results, task, mixer, length):
        notes.append("other rates unfinished")
    return ", ".join(notes)


def draw_figure(grid: Grid, results: Results) -> Figure:
    figure = Figure((3.8 * len(grid.tasks), 6.2), dpi=110, layout="constrained")
    panels = figure.subplots(2, len(grid.tasks), sharey=True, squeeze=False)
    for task, (by_length, by_step) in zip(grid.tasks, panels.T, strict=True):
        by_length.set(title=TASKS[task], xlabel="Length")
        by_length.set_xscale("log", base=2)
        by_length.set_xticks(grid.lengths, map(str, grid.lengths))
        by_length.minorticks_off()
        by_step.set(xlabel=f"Steps, at length {grid.curve_length}", xlim=(0, 1.03 * grid.steps))
        by_step.locator_params(axis="x", nbins=5, integer=True)
        for mixer in grid.mixers:
            _plot_mixer(by_length, by_step, grid, results, task, mixer)
    for axes in panels.flat:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e8e8")
    panels[0, 0].set_ylabel("Peak accuracy")
    panels[1, 0].set_ylabel("Accuracy")
    keys = [Line2D([], [], label=MIXERS[mixer], **_style(mixer)) for mixer in grid.mixers]
    if not all(is_settled(grid, results, *arm) for arm in grid.arms()):
        keys.append(Line2D([], [], color="black", **_UNFINISHED))
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return figure


def _plot_mixer(by_length: Axes, by_step: Axes, grid: Grid, results: Results, task: str, mixer: str) -> None:
    best = {n: result for n in grid.lengths if (result := best_result(grid, results, task, mixer, n))}
    # An unfinished peak is only a lower bound, which a line would show as a fall.
    peaks = {n: result.peak for n, result in best.items() if is_settled(grid, results, task, mixer, n)}
    style = _style(mixer)
    by_length.plot(list(peaks), list(peaks.values()), label=mixer, **style)
    if curve := best.get(grid.curve_length):
        by_step.plot(curve.steps, curve.accuracy, label=mixer, markevery=[-1], **style)
    for length, result in best.items():
        if length not in peaks:
            by_length.plot(length, result.peak, color=style["color"], **_UNFINISHED)
            if result is curve:
                by_step.plot(result.steps[-1], result.accuracy[-1], color=style["color"], **_UNFINISHED)


def _style(mixer: str) -> dict[str, Any]:
    """Hollow markers of three shapes, so that mixers that tie all show."""
    number = list(MIXERS).index(mixer)
    return {"color": f"C{number}", "marker": "os^"[number], "markerfacecolor": "none"}
