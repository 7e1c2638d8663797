"""A reward for the form of a completion, right or wrong."""

from typing import Any

from rlmath.rewards.accuracy import text_of

from rlmath.verify import final_box


def boxed(completions: list[Any], **_: Any) -> list[float]:
    """1 when the completion commits to one complete, non-empty box outside its reasoning, else 0."""
    return [float(final_box(text_of(completion)) is not None) for completion in completions]
