"""The run folder. Only the first process writes to it, but for the files of a large save."""

import json
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rlmath.errors import UserError
from rlmath.prompting.format import PromptFormat
from rlmath.recipe.reading import load_recipe
from rlmath.recipe.schema import ModelSpec, Recipe
from rlmath.recipe.stored import as_stored
from rlmath.run.lineage import Lineage
from rlmath.storage.atomic import atomic_folder, discard_folder, lock_folder, remove_leftovers, replace_file
from rlmath.storage.versions import FORMAT_VERSION, check_not_newer

logger = logging.getLogger(__name__)

Metrics = dict[str, float]

_HEADER = re.compile(rb"# rlmath run folder, format (\d+)(?:\r?\n# started in format (\d+))?")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser()
        self.recipe_file, self.metrics_file = path / "recipe.yaml", path / "metrics.jsonl"
        self.pass_rates, self.removed = path / "pass_rates.json", path / "removed.jsonl"
        self.report, self.prompt_file = path / "report.html", path / "prompt.json"
        self.start, self.warm_start, self.model = path / "start", path / "warm_start", path / "model"
        self.checkpoints, self.evals, self.rollouts = path / "checkpoints", path / "evals", path / "rollouts"
        self.lineage_file, self.user_code = path / "lineage.json", path / "user_code"
        self.tracker_ids = path / "trackers.json"

    @staticmethod
    def around(checkpoint: Path) -> "RunFolder | None":
        return next((run for run in map(RunFolder, checkpoint.parents[:2]) if run.is_ours()), None)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def evaluation(self, step: int) -> Path:
        return self.evals / f"step-{step}"

    def rollouts_file(self, step: int) -> Path:
        return self.rollouts / f"step-{step}" / "rollouts.jsonl"

    def rollout_steps(self) -> list[int]:
        return sorted(step for step in _steps_in(self.rollouts) if self.rollouts_file(step).exists())

    def checkpoint_steps(self) -> list[int]:
        return sorted(_steps_in(self.checkpoints))

    def evaluation_steps(self) -> list[int]:
        return sorted(_steps_in(self.evals))

    def history(self) -> list[tuple[int, Path]]:
        """The folders that a stage inherits, each with its step."""
        parents = self.evals, self.user_code
        return [(step, parent / f"step-{step}") for parent in parents for step in _steps_in(parent)]

    def latest_user_code(self) -> Path | None:
        steps = _steps_in(self.user_code)
        return self.user_code / f"step-{max(steps)}" if steps else None

    def read_lineage(self) -> Lineage | None:
        """None unless this run is a stage."""
        file = self.lineage_file
        try:
            return Lineage.model_validate_json(file.read_bytes()) if file.exists() else None
        except ValidationError as error:
            raise UserError(f"{file} is damaged: {error.errors()[0]['msg']}.") from error

    def first_step(self) -> int:
        """The step at which this run left its parent, or 0."""
        lineage = self.read_lineage()
        return lineage.stages[-1].step if lineage else 0

    def starting_seed(self, recipe: Recipe) -> int:
        """The first stage's. It draws any random weights, and all evals, which then make one curve."""
        return (self.read_lineage() or recipe).seed

    def model_at(self, step: int, recipe: Recipe) -> ModelSpec:
        """Step 0 is the run's own copy once it has one, and until then what the recipe names."""
        copies = (path for path in (self.warm_start, self.start) if path.exists())
        own = self.checkpoint(step) if step else next(copies, None)
        if own is None:
            return recipe.model
        return ModelSpec(path=str(own.resolve()), experts=recipe.model.experts)

    def is_ours(self) -> bool:
        return self.started_in() is not None

    def started_in(self) -> int | None:
        """The format in which this run started, or None if it is no run folder. Refuses a newer release's."""
        header = _HEADER.match(self.recipe_file.read_bytes()) if self.recipe_file.is_file() else None
        if header is None:
            return None
        check_not_newer(int(header[1]), self.path)
        return int(header[2] or header[1])

    def read_recipe(self) -> Recipe:
        return as_stored(load_recipe(self.recipe_file))

    def write_prompt_format(self, prompt_format: PromptFormat) -> None:
        replace_file(self.prompt_file, [prompt_format.model_dump_json(indent=2).encode()])

    def read_prompt_format(self) -> PromptFormat:
        """Format 1 had no such file, and nothing to record but the instruction."""
        if not self.prompt_file.exists():
            return PromptFormat(instruction=self.read_recipe().data.instruction)
        return PromptFormat.model_validate_json(self.prompt_file.read_bytes())

    def contents(self) -> list[Path]:
        """What is there under the names that a run writes."""
        files = [self.recipe_file, self.metrics_file, self.pass_rates, self.removed, self.report]
        folders = [self.start, self.warm_start, self.model, self.checkpoints, self.evals, self.rollouts]
        others = [self.prompt_file, self.lineage_file, self.user_code, self.tracker_ids]
        return [path for path in files + folders + others if path.exists()]

    def check_can_be_made(self) -> None:
        """Permissions are left to the first write, since a plan may be for another machine."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise UserError(f"{nearest} is not a folder. Set another out=.")

    def stamp(self) -> list[object]:
        """Changes whenever a run starts here or makes progress. A watcher's evals leave it alone."""
        paths = [self.recipe_file, self.metrics_file, self.start, self.warm_start, self.model]
        return [self.checkpoint_steps(), *(path.exists() and path.stat().st_mtime_ns for path in paths)]

    @contextmanager
    def claim(self, recipe: Recipe, step: int, stamp: list[object]) -> Iterator[None]:
        """Locks the folder, records the recipe, and forgets what came after the checkpoint of `step`.

        `stamp` is from before `step` was chosen, which may be minutes ago.
        """
        with lock_folder(self.path, f"Another run is using {self.path}. Set another out=."):
            if self.stamp() != stamp:
                raise UserError(f"Another run wrote to {self.path} while this one was starting. Run again.")
            settings = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
            header = f"# rlmath run folder, format {FORMAT_VERSION}\n"
            if step and (started_in := self.started_in()) not in (None, FORMAT_VERSION):
                header += f"# started in format {started_in}\n"
            replace_file(self.recipe_file, [(header + settings).encode()])
            for parent in (self.path, self.checkpoints, self.rollouts, self.user_code):
                remove_leftovers(parent)
            for damaged in (self.checkpoint(later) for later in self.checkpoint_steps() if later > step):
                damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{time.time_ns()}"))
            rows = self.read_metrics()
            kept = [row for row in rows if step and row["step"] <= step]
            if len(kept) < len(rows):
                logger.warning(
                    f"Discarding {len(rows) - len(kept)} rows of metrics that no checkpoint covers."
                )
            self.write_metrics(kept)
            if not step:
                self.lineage_file.unlink(missing_ok=True)
                self.tracker_ids.unlink(missing_ok=True)
            for parent in (self.evals, self.rollouts, self.user_code):
                for later in _steps_in(parent):
                    if later > step or not step:
                        shutil.rmtree(parent / f"step-{later}")
            yield

    def write_metrics(self, rows: list[Metrics]) -> None:
        replace_file(self.metrics_file, (_line(row).encode() for row in rows))

    def append_metrics(self, row: Metrics) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(_line(row))
            # A checkpoint must not outlast its rows when the machine itself goes down.
            file.flush()
            os.fsync(file.fileno())

    def read_metrics(self) -> list[Metrics]:
        file, rows = self.metrics_file, []
        # What follows the last newline is nothing, or a row that is being written or that a crash cut short.
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        for number, line in enumerate(lines, start=1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                rows.append(row)
            elif line.strip():
                raise UserError(f"{file}, line {number} is not a JSON object with a step. Remove that line.")
        return rows

    def write_rollouts(self, step: int, records: list[dict[str, Any]]) -> None:
        with atomic_folder(self.rollouts / f"step-{step}") as folder:
            (folder / "rollouts.jsonl").write_text(_json_lines(records), encoding="utf-8")

    def write_removed(self, rows: list[dict[str, Any]]) -> None:
        """Adds to the list, since a run that starts again does not reload a finished warm start's data."""
        earlier = self.removed.read_text(encoding="utf-8") if self.removed.exists() else ""
        if rows:
            lines = dict.fromkeys((earlier + _json_lines(rows)).split("\n")[:-1])
            replace_file(self.removed, (f"{line}\n".encode() for line in lines))

    def prune_checkpoints(self, keep: int, best: str | None) -> None:
        """Keeps the last few, and the one that scored highest on the benchmark `best`."""
        steps, key = self.checkpoint_steps(), f"eval/{best}/accuracy"
        rows = [row for row in self.read_metrics() if key in row and row["step"] in steps] if best else []
        best_step = max(rows, key=lambda row: row[key])["step"] if rows else None
        for step in steps[:-keep]:
            if step != best_step:
                discard_folder(self.checkpoint(step))


def _json_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def _line(row: Metrics) -> str:
    # JSON has no NaN.
    return (
        json.dumps({key: None if v is None or not math.isfinite(v) else v for key, v in row.items()}) + "\n"
    )


def _steps_in(folder: Path) -> list[int]:
    return [
        int(match[1]) for path in folder.glob("step-*") if (match := re.fullmatch(r"step-(\d+)", path.name))
    ]
