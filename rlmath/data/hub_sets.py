"""The sets that are known by name, and rows from the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from rlmath.data.columns import Row
from rlmath.data.files import BATCH_ROWS, arrow_rows
from rlmath.errors import UserError
from rlmath.hub import explain_hub_failure


class HubSet(NamedTuple):
    repository: str
    config: str | None = None
    split: str | None = None


HUB_SETS = {
    "math500": HubSet("HuggingFaceH4/MATH-500", split="test"),
    "aime_2024": HubSet("HuggingFaceH4/aime_2024", split="train"),
    "aime_2025": HubSet("MathArena/aime_2025", split="train"),
    "aime_2026": HubSet("MathArena/aime_2026", split="train"),
    "amc_2023": HubSet("math-ai/amc23", split="test"),
    "hmmt_feb_2025": HubSet("MathArena/hmmt_feb_2025", split="train"),
    "gsm8k": HubSet("openai/gsm8k", split="test"),
    "math_train": HubSet("DigitalLearningGmbH/MATH-lighteval", split="train"),
    "gsm8k_train": HubSet("openai/gsm8k", split="train"),
    "dapo_math": HubSet("open-r1/DAPO-Math-17k-Processed", "en", "train"),
}
# For repositories that declare no default, though one config is what everybody means.
_USUAL_CONFIGS = {"openai/gsm8k": "main"}


def download_rows(hub_set: HubSet, preferred_split: str) -> Iterator[tuple[str, Row]]:
    import datasets

    repository = hub_set.repository
    config = hub_set.config or _USUAL_CONFIGS.get(repository)
    try:
        splits = datasets.load_dataset(repository, config)
    except Exception as error:
        configs = []
        if isinstance(error, ValueError):
            with suppress(Exception):  # the first failure is the one to report
                configs = datasets.get_dataset_config_names(repository)
        if (config not in configs and configs) if config else len(configs) > 1:
            raise UserError(
                f"{repository} has the configs {', '.join(configs)}. Name one with config (--config)."
            ) from error
        raise UserError(f"Cannot load the data set {repository}: {explain_hub_failure(error)}") from error
    split = hub_set.split or (next(iter(splits)) if len(splits) == 1 else preferred_split)
    if split not in splits:
        raise UserError(
            f"{repository} has no '{split}' split, only {', '.join(splits)}. Name one with split (--split)."
        )
    return arrow_rows(splits[split].with_format("arrow").iter(BATCH_ROWS))
