import numpy as np
import pytest

from evaluation.thresholds import choose_operating_point, compute_operating_points, count_required_cases


def choose(confidences, correct, min_accuracy):
    return choose_operating_point(compute_operating_points(confidences, correct), min_accuracy)


def test_the_promise_holds_in_19_draws_of_20_and_keeps_most_of_the_coverage():
    """An answer with confidence c, uniform in [0.5, 1], is right with probability c: above t, (1 + t) / 2 are right."""
    rng, draws = np.random.default_rng(0), []
    for _ in range(200):
        confidences = rng.uniform(0.5, 1, 1000)
        draws.append(choose(confidences.tolist(), (rng.random(1000) < confidences).tolist(), 0.9))
    assert sum(point is not None and (1 + point.threshold) / 2 < 0.9 for point in draws) <= 10
    assert np.median([point.coverage if point else 0 for point in draws]) > 0.2  # of the 0.4 that is possible


@pytest.mark.parametrize("min_accuracy", [0.8, 0.95])
def test_too_few_cases_promise_nothing(min_accuracy):
    count = count_required_cases(min_accuracy)
    assert choose([0.9] * (count - 1), [True] * (count - 1), min_accuracy) is None
    assert choose([0.9] * count, [True] * count, min_accuracy).coverage == 1


def test_equal_confidences_stay_together_and_an_unscored_answer_is_never_accepted():
    points = compute_operating_points([0.9] * 100 + [0.5] * 50 + [0] * 50, [True] * 125 + [False] * 25 + [True] * 50)
    assert [(point.threshold, point.count) for point in points] == [(0.9, 100), (0.5, 150)]
    assert choose_operating_point(points, 0.9).coverage == 0.5
