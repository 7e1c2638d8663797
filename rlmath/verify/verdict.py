"""What a check returns."""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    """Why a response was accepted or rejected."""

    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    HEDGE = "hedge"
    RESTATED = "restated"
    UNEVALUATED = "unevaluated"
    UNREADABLE_ANSWER = "unreadable_answer"
    UNREADABLE_GOLD = "unreadable_gold"
    TOO_LARGE = "too_large"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Verdict:
    """Truthy when the response is correct. `answer` is the text that was graded, if any was found."""

    reason: Reason
    answer: str | None = None

    @property
    def correct(self) -> bool:
        return self.reason is Reason.CORRECT

    def __bool__(self) -> bool:
        return self.correct
