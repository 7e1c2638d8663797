"""Majority voting, in which answers that are mathematically equal vote together."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

from rlmath.data.answers import same_answer
from rlmath.evaluation.samples import GradedSample
from rlmath.verify import Reason

# Each comparison of such an answer would run to the verifier's limit again.
_COMPARED_AS_TEXT = (Reason.TIMEOUT, Reason.TOO_LARGE)
_equal = lru_cache(maxsize=2**16)(same_answer)


def majority_score(samples: Sequence[GradedSample]) -> float:
    """The chance that a sample drawn from one problem's largest camps is correct.

    The camps are formed without the gold, and a sample with no answer does not vote.
    """
    votes = Counter(s.answer for s in samples if s.answer is not None and s.reason != Reason.NO_ANSWER)
    correct = {s.answer for s in samples if s.correct}
    costly = {s.answer for s in samples if s.reason in _COMPARED_AS_TEXT}
    winners: list[str] = []
    most = 0
    # Comparisons are slow, so they stop once the answers that are left cannot change the score.
    while votes.total() >= max(most, 1) and not correct.isdisjoint([*votes, *winners]):
        leader = min(votes, key=lambda answer: (-votes[answer], answer))
        allies = [a for a in votes if a == leader or (not costly & {a, leader} and _equal(a, leader))]
        camp = [answer for answer in allies for _ in range(votes.pop(answer))]
        if len(camp) > most:
            winners, most = camp, len(camp)
        elif len(camp) == most:
            winners += camp
    return fmean(answer in correct for answer in winners) if winners else 0.0
