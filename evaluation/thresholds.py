"""Choosing the confidence above which a model's answers reach a promised accuracy (selective prediction)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

RISK = 0.05  # the probability, over draws of the test set, that the promise does not hold
START_COVERAGES = (0.0, 0.3)  # where each sequence of tests begins; they share RISK equally
STEP_COUNT = 100


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float  # answers with at least this confidence are accepted
    count: int  # of accepted answers
    coverage: float  # their share of all cases
    accuracy: float  # among them
    lower_bound: float  # Clopper and Pearson's, on that accuracy


def compute_operating_points(confidences: Sequence[float], correct: Sequence[bool]) -> list[OperatingPoint]:
    """Return about STEP_COUNT thresholds, from the strictest to the one that accepts every answer above 0."""
    from scipy.special import betaincinv

    cases = sorted(zip(confidences, correct, strict=True), reverse=True)
    step = math.ceil(len(cases) / STEP_COUNT)
    points: list[OperatingPoint] = []
    correct_count = 0
    for count, (confidence, is_correct) in enumerate(cases, 1):
        correct_count += is_correct
        next_confidence = cases[count][0] if count < len(cases) else 0
        is_due = count >= step + (points[-1].count if points else 0) or next_confidence == 0
        if is_due and next_confidence < confidence:  # A threshold cannot separate equal confidences.
            bound = betaincinv(correct_count, count - correct_count + 1, _get_test_level()) if correct_count else 0
            points.append(OperatingPoint(confidence, count, count / len(cases), correct_count / count, float(bound)))
    return points


def choose_operating_point(points: Sequence[OperatingPoint], min_accuracy: float) -> OperatingPoint | None:
    """Return the point of most coverage whose accuracy is shown to be at least `min_accuracy`, if there is one.

    Thresholds are tested in a fixed order until one fails, so trying many costs no further risk (Learn then Test,
    Angelopoulos et al., 2021). A second sequence starts later, where a few confident errors cannot end it at once.
    """
    testable = [point for point in points if point.count >= count_required_cases(min_accuracy)]
    passed = []
    for start in START_COVERAGES:
        for point in (point for point in testable if point.coverage >= start):
            if point.lower_bound < min_accuracy:
                break
            passed.append(point)
    return max(passed, key=lambda point: point.count, default=None)


def count_required_cases(min_accuracy: float) -> int:
    """Return the fewest accepted answers, all of them correct, that can show `min_accuracy`."""
    return math.ceil(math.log(_get_test_level()) / math.log(min_accuracy))


def _get_test_level() -> float:
    return RISK / len(START_COVERAGES)
