"""The record of one graded sample."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GradedSample:
    problem_index: int
    sample_index: int
    question: str
    gold: str
    response: str
    answer: str | None
    correct: bool
    reason: str
    tokens: int
    truncated: bool
    subject: str | None = None
    level: str | None = None


Graded = dict[str, list[GradedSample]]
