"""Loads a source: a known name, a file, or a hub id."""

import logging
from pathlib import Path
from typing import Literal, NamedTuple

from rlmath.data.arithmetic import addition_rows
from rlmath.data.files import SUFFIXES, Row, read_rows
from rlmath.data.problems import Problem, parse_row
from rlmath.errors import UserError, did_you_mean
from rlmath.hub import explain_hub_failure, is_hub_id

logger = logging.getLogger(__name__)


class HubSet(NamedTuple):
    repository: str
    config: str | None = None
    split: str | None = None


HUB_SETS = {
    "math500": HubSet("HuggingFaceH4/MATH-500", split="test"),
    "aime_2024": HubSet("HuggingFaceH4/aime_2024", split="train"),
    "aime_2025": HubSet("MathArena/aime_2025", split="train"),
    "aime_2026": HubSet("MathArena/aime_2026", split="train"),
    "math_train": HubSet("DigitalLearningGmbH/MATH-lighteval", split="train"),
    "gsm8k_train": HubSet("openai/gsm8k", "main", "train"),
    "dapo_math": HubSet("open-r1/DAPO-Math-17k-Processed", "en", "train"),
}
GENERATED_SETS = {
    "arithmetic": lambda: addition_rows(held_out=False),
    "arithmetic_test": lambda: addition_rows(held_out=True),
}


def source_name(source: str) -> str:
    path = Path(source)
    return path.stem if path.suffix.lower() in SUFFIXES else path.name


def load_problems(source: str, split: Literal["train", "test"]) -> list[Problem]:
    """`split` is the one to take from a hub id that has several."""
    rows = _load_rows(source, split)
    parsed = [parse_row(row, f"{source}, row {index + 1}") for index, row in enumerate(rows)]
    problems = [problem for problem in parsed if problem is not None]
    if not problems:
        raise UserError(f"{source} has no row with both a problem and an answer.")
    if len(problems) < len(rows):
        skipped, first = len(rows) - len(problems), parsed.index(None) + 1
        logger.warning(
            "%s: skipped %d rows with no problem or no answer, first row %d.", source, skipped, first
        )
    return problems


def _load_rows(source: str, split: str) -> list[Row]:
    if source in GENERATED_SETS:
        return GENERATED_SETS[source]()
    if source in HUB_SETS:
        return _download(HUB_SETS[source], split)
    path = Path(source).expanduser()
    if path.is_file():
        return read_rows(path)
    if path.is_dir():
        raise UserError(f"{source} is a folder. Name a file in it.")
    if path.suffix.lower() in SUFFIXES or ("/" in source and not is_hub_id(source)):
        siblings = [str(file) for file in path.parent.glob(f"*{path.suffix}")]
        raise UserError(f"The file {source} does not exist.{did_you_mean(source, siblings)}")
    if "/" not in source:
        names = [*HUB_SETS, *GENERATED_SETS]
        raise UserError(
            f"'{source}' is not a file, a hub id or a known set.{did_you_mean(source, names)} "
            f"The known sets are {', '.join(names)}."
        )
    return _download(HubSet(source), split)


def _download(hub_set: HubSet, preferred_split: str) -> list[Row]:
    import datasets

    try:
        splits = datasets.load_dataset(hub_set.repository, hub_set.config)
    except Exception as error:
        raise UserError(
            f"Cannot load the data set {hub_set.repository}: {explain_hub_failure(error)}"
        ) from error
    split = hub_set.split or (next(iter(splits)) if len(splits) == 1 else preferred_split)
    if split not in splits:
        raise UserError(
            f"{hub_set.repository} has no '{split}' split, only {', '.join(splits)}. Name a file."
        )
    return splits[split].to_list()
