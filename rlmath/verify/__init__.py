"""Decides whether a response gives the gold answer. `docs/verifier.md` states the policy."""

from fractions import Fraction

from rlmath.verify.extract import final_box
from rlmath.verify.verdict import Reason, Verdict

__all__ = ["Reason", "Verdict", "final_box", "verify"]


def verify(*, response: str, gold: str, question: str | None = None, lenient: bool = False) -> Verdict:
    """Grade one response."""
    answer = final_box(response)
    if answer is None:
        return Verdict(Reason.NO_ANSWER)
    try:
        same = answer == gold or Fraction(answer[:100]) == Fraction(gold)
    except (ValueError, ZeroDivisionError):
        same = False
    return Verdict(Reason.CORRECT if same else Reason.WRONG, answer)
