import itertools
import json
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from statistics import fmean

import numpy as np
import pytest

from rlmath.evaluation.statistics import mean_score, paired_difference, pass_at_k
from rlmath.evaluation.summary import summarize
from rlmath.evaluation.voting import majority_score
from tests.evaluation.graded import grade

TRIALS = 2000
# 95%, less three standard errors of the simulation.
LEAST_COVERAGE = 0.935


def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample():
    for samples in range(1, 9):
        for correct, k in itertools.product(range(samples + 1), range(1, samples + 1)):
            subsets = itertools.combinations([index < correct for index in range(samples)], k)
            assert pass_at_k(samples, correct, k) == pytest.approx(fmean(map(any, subsets)))
    assert pass_at_k(2048, 1, 1024) == 0.5


def coverage(estimates, truth):
    return fmean(low <= truth <= high for _, low, high in estimates)


@pytest.mark.parametrize(
    ("problems", "samples", "a", "b"),
    [
        (30, 64, 0.3, 0.7),  # AIME: most problems are always or never solved
        (30, 64, 0.02, 0.6),  # a weak model, which often solves none
        (30, 64, 0.6, 0.02),
        (30, 1, 1, 9),
        (30, 1, 1, 1),
        (10, 4, 0.5, 0.5),
        (500, 4, 0.7, 0.3),
    ],
)
def test_intervals_cover_the_true_accuracy_and_pass_at_k(problems, samples, a, b):
    """Each problem's chance of being solved is drawn from Beta(a, b), whose moments give the truth."""
    random = np.random.default_rng(0)
    solved = random.binomial(samples, random.beta(a, b, (TRIALS, problems)))
    for k in {1, min(samples, 8)}:
        scores = np.array([pass_at_k(samples, correct, k) for correct in range(samples + 1)])[solved]
        estimates = [mean_score(row) for row in scores.tolist()]
        truth = 1 - np.prod([(b + i) / (a + b + i) for i in range(k)])
        print(f"pass@{k}: {coverage(estimates, truth):.3f}")
        assert coverage(estimates, truth) >= LEAST_COVERAGE
        assert problems < 500 or coverage(estimates, truth) <= 0.965
        assert all(0 <= low <= mean <= high <= 1 for mean, low, high in estimates)


@pytest.mark.parametrize(
    ("problems", "samples", "learned"),
    [(30, 64, 0), (30, 64, 0.1), (30, 64, 0.3), (30, 1, 0.1), (500, 4, 0.1)],
)
def test_the_paired_interval_covers_the_true_gain(problems, samples, learned):
    """A share of the problems come to be solved always, and the rest stay as they were."""
    random = np.random.default_rng(0)
    before = random.beta(0.3, 0.7, (TRIALS, problems))
    after = np.where(random.random(before.shape) < learned, 1, before)
    scores = [(random.binomial(samples, chance) / samples).tolist() for chance in (before, after)]
    covered = coverage(map(paired_difference, *scores), learned * 0.7)
    print(f"paired: {covered:.3f}")
    assert LEAST_COVERAGE <= covered <= (1 if problems < 500 else 0.965)


def test_binary_scores_give_the_textbook_intervals():
    z = 1.959964
    p = (7 + z**2 / 2) / (30 + z**2)
    margin = z * (p * (1 - p) / (30 + z**2)) ** 0.5
    assert mean_score([1] * 7 + [0] * 23) == pytest.approx((7 / 30, p - margin, p + margin))
    gained, lost = (9 + 1) / 32, (2 + 1) / 32
    margin = z * ((gained + lost - (gained - lost) ** 2) / 32) ** 0.5
    difference = paired_difference([0] * 9 + [1] * 2 + [1] * 19, [1] * 9 + [0] * 2 + [1] * 19)
    assert difference == pytest.approx((7 / 30, 7 / 32 - margin, 7 / 32 + margin))


def test_repeating_each_sample_does_not_narrow_the_interval():
    once, often = (
        summarize([s for index in range(30) for s in grade(index, "1", [str(index % 3)] * k)])
        for k in (1, 64)
    )
    assert (often["accuracy_low"], often["accuracy_high"]) == (once["accuracy_low"], once["accuracy_high"])


@pytest.mark.parametrize(
    ("gold", "answers", "score"),
    [
        (r"\frac12", ["0.5", "1/2", r"\dfrac{1}{2}", "3", "3"], 1),
        ("3", [r"\sqrt{8}", r"2\sqrt2", r"\sqrt{2}\cdot 2", "3", "3"], 0),
        ("x^2-1", ["(x-1)(x+1)", "x^2-1", "x", "x"], 0.5),
        ("3", [None, None, None, "3"], 1),
        ("3", [None, None], 0),
        ("3", ["1", "2", "3"], 1 / 3),
    ],
)
def test_equal_answers_vote_together(gold, answers, score):
    for order in (answers, answers[::-1]):
        assert majority_score(grade(0, gold, order)) == pytest.approx(score)


def test_the_vote_agrees_with_a_count_of_exact_fractions():
    for answers in itertools.combinations_with_replacement(["1/2", "0.5", "2", "4/2", "2.0", "7", None], 5):
        votes = Counter(Fraction(answer) for answer in answers if answer)
        winners = [value for value, count in votes.items() if count == max(votes.values())]
        expected = winners.count(Fraction(1, 2)) / max(len(winners), 1)
        assert majority_score(grade(0, "0.5", answers)) == pytest.approx(expected), answers


def test_the_summary_of_a_small_eval():
    samples = [
        *grade(0, "1", ["1", "1", "2"], subject="Algebra", level="10"),
        *grade(1, "1", ["2", "2", "1"], subject="Algebra", level="9"),
        *grade(2, "1", [None, None, "2"], level="9"),
    ]
    samples[6] = replace(samples[6], truncated=True)
    summary = json.loads(json.dumps(summarize(samples)))
    passed = {k: estimate["mean"] for k, estimate in summary["pass_at_k"].items()}
    assert passed == pytest.approx({"1": 1 / 3, "2": 5 / 9, "3": 2 / 3})
    assert summary["maj_at_k"]["3"]["mean"] == pytest.approx(1 / 3)
    assert (summary["truncated"], summary["no_answer"]) == pytest.approx((1 / 9, 2 / 9))
    subjects = {name: (part["accuracy"], part["problems"]) for name, part in summary["by_subject"].items()}
    assert subjects == {"Algebra": (0.5, 2), "unknown": (0, 1)}
    assert list(summary["by_level"]) == ["9", "10"]
    assert "by_subject" not in summarize(grade(0, "1", ["1"]))
