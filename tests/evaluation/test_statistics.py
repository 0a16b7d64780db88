import random
from collections import defaultdict
from operator import add

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evaluation.statistics import compare, compute_confidence_sequence, estimate, estimate_pass_at_k

shares = st.lists(st.floats(0, 1) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=30)


@pytest.mark.parametrize(("right", "n"), [(0, 10), (7, 20), (50, 50), (1, 1)])
def test_accuracy_has_wilsons_interval(right, n):
    result = estimate([1] * right + [0] * (n - right))
    assert (result.low, result.high) == pytest.approx(stats.binomtest(right, n).proportion_ci(method="wilson"))


@given(shares)
def test_an_interval_holds_the_score_and_is_never_a_point(scores):
    result = estimate(scores)
    assert 0 <= result.low <= result.value <= result.high <= 1
    assert result.high - result.low > 0.01


def test_an_unbounded_score_has_students_interval_and_follows_its_weights():
    values = [1.5, 2.5, 4.0, 3.0]
    result = estimate(values, bounded=False)
    assert (result.low, result.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert estimate([1.0, 4.0], [2, 1], bounded=False).value == 2
    assert estimate([1.0], bounded=False).low is None


def test_intervals_cover_the_truth_as_often_as_they_claim():
    draw = random.Random(0)
    result = [estimate([draw.betavariate(1, 4) for _ in range(60)]) for _ in range(400)]
    assert 0.93 <= sum(interval.low <= 0.2 <= interval.high for interval in result) / 400 < 1


def test_right_or_wrong_is_tested_on_the_items_that_differ():
    result = compare([1] * 9 + [0] * 2 + [1] * 30, [0] * 9 + [1] * 2 + [1] * 30)
    assert (result.higher, result.lower, result.value) == (9, 2, 7 / 41)
    assert result.p_value == pytest.approx(stats.binomtest(2, 11).pvalue)


def test_graded_scores_get_a_paired_t_test():
    first, second = [0.5, 0.7, 0.2, 0.9, 0.4], [0.4, 0.5, 0.25, 0.6, 0.3]
    result, expected = compare(first, second), stats.ttest_rel(first, second)
    assert (result.p_value, result.low, result.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )


def test_two_equal_gaps_prove_nothing():
    assert not compare([0.75, 0.75], [0.5, 0.5]).significant


@given(shares, st.randoms(use_true_random=False))
def test_the_order_of_the_models_only_changes_the_sign(first, draw):
    second = draw.sample(first, len(first))
    forth, back = compare(first, second), compare(second, first)
    assert (forth.value, forth.p_value) == pytest.approx((-back.value, back.p_value))
    assert compare(first, first).p_value == 1


def test_pass_at_k_is_the_chance_that_a_draw_holds_a_pass():
    assert [estimate_pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert estimate_pass_at_k(200, 0, 100) == 0


@pytest.mark.parametrize(("rate", "ties"), [(0.5, 0), (0.5, 0.6), (0.8, 0.2)])
def test_a_confidence_sequence_holds_at_every_look(rate, ties):
    """Exactly: the chance of every path of votes, up to the first look at which the interval misses the truth."""
    steps = {(1, 0, 0): rate - ties / 2, (0, 1, 0): ties, (0, 0, 1): 1 - rate - ties / 2}
    alive = {(0, 0, 0): 1.0}
    for _ in range(12 if ties else 24):
        reached = defaultdict(float)
        for counts, chance in alive.items():
            for step, share in steps.items():
                if share:
                    reached[tuple(map(add, counts, step))] += chance * share
        intervals = {counts: compute_confidence_sequence(*counts) for counts in reached}
        alive = {at: chance for at, chance in reached.items() if intervals[at].low <= rate <= intervals[at].high}
    assert 0.95 <= sum(alive.values()) < 1


def test_a_confidence_sequence_decides_when_the_votes_do_and_ties_do_not_hold_it_back():
    assert compute_confidence_sequence(7, 0, 0).low < 0.5 < compute_confidence_sequence(8, 0, 0).low
    assert compute_confidence_sequence(8, 100, 0).low > 0.5
    assert compute_confidence_sequence(0, 0, 8).high < 0.5
    large = compute_confidence_sequence(5200, 0, 4800)
    assert (large.low, large.high) == pytest.approx((0.501, 0.539), abs=0.002)
