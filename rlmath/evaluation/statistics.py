"""Estimates and 95% intervals. The problem is the unit, since samples of one problem are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def as_percent(self) -> str:
        return f"{self.mean:.1%} [{100 * self.low:.1f}, {100 * self.high:.1f}]"

    def as_points(self) -> str:
        return f"{100 * self.mean:+.1f} points [{100 * self.low:+.1f}, {100 * self.high:+.1f}]"


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def mean_score(scores: Sequence[float]) -> Estimate:
    """Of one score in [0, 1] for each problem. On scores of 0 and 1 this is Agresti and Coull's interval."""
    return _estimate(scores, 0, 1, _Z**2 / 2)


def paired_difference(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """Of two scores for each problem. On scores of 0 and 1 this is Bonett and Price's interval."""
    return _estimate([b - a for a, b in zip(before, after, strict=True)], -1, 1, 1)


def _estimate(values: Sequence[float], least: float, most: float, padding: float) -> Estimate:
    """A normal interval, once `padding` imaginary problems are added at each end of the range.

    Without them, 30 problems that all score near 0 would claim a certainty that they cannot give.
    """
    count = len(values) + 2 * padding
    centre = (math.fsum(values) + padding * (least + most)) / count
    squares = math.fsum((value - centre) ** 2 for value in values)
    squares += padding * ((least - centre) ** 2 + (most - centre) ** 2)
    margin = _Z * math.sqrt(squares) / count
    return Estimate(fmean(values), float(max(least, centre - margin)), float(min(most, centre + margin)))
