import random
from itertools import permutations

import krippendorff
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from annotate import metrics, tally
from annotate.answers import SubmittedRanking, parse_answer, to_dense_ranks
from annotate.consensus import compute_consensus, count_required_answers
from benchmarks.annotation_overlap import simulate
from inference.errors import Refused


def make_rankings_strategy(size, **size_limits):
    ranking = st.lists(st.integers(0, size - 1), min_size=size, max_size=size).map(
        lambda ranks: SubmittedRanking(to_dense_ranks(ranks))
    )
    return st.lists(ranking, **size_limits)


teams = st.integers(2, 6).flatmap(lambda size: make_rankings_strategy(size, min_size=1, max_size=6))


def compute_pairs(*ranks, **options):
    return compute_consensus([SubmittedRanking(ranking) for ranking in ranks], len(ranks[0]), **options).pairs


def test_one_ranking_gives_its_pairs_and_none_for_a_tie():
    assert compute_pairs((1, 0, 1)) == [(1, 0), (1, 2)]


def test_the_margin_decides():
    assert compute_pairs((0, 1), (1, 0)) == []
    assert compute_pairs((0, 1), (0, 0)) == []
    assert compute_pairs((0, 1), (0, 0), (0, 0)) == []
    assert compute_pairs((0, 1), (1, 0), (1, 0)) == [(1, 0)]
    assert compute_pairs((0, 1), (1, 0), (1, 0), min_margin=2) == []


def test_a_circle_gives_no_pair_and_is_disputed():
    result = compute_consensus(
        [SubmittedRanking((0, 1, 2, 3)), SubmittedRanking((1, 2, 0, 3)), SubmittedRanking((2, 0, 1, 3))], 4
    )
    assert (result.pairs, result.ranks, result.disputed) == ([(0, 3), (1, 3), (2, 3)], [0, 0, 0, 1], True)


def test_only_opposed_votes_are_a_dispute():
    assert compute_consensus([SubmittedRanking((0, 1)), SubmittedRanking((1, 0))], 2).disputed
    assert compute_consensus([SubmittedRanking((0,)), SubmittedRanking(all_bad=True)], 1).disputed
    assert not compute_consensus([SubmittedRanking((0, 1)), SubmittedRanking((0, 0))], 2).disputed


def test_a_flagged_response_wins_no_pair():
    result = compute_consensus([SubmittedRanking((0, 1, 2), flagged=(1,)), *[SubmittedRanking((0, 1, 2))] * 2], 3)
    assert (result.pairs, result.bad) == ([(0, 1), (0, 2)], [False, True, False])


@given(teams, st.randoms())
def test_no_order_of_answers_or_responses_changes_the_result(answers, rng):
    size = len(answers[0].ranks)
    order = rng.sample(range(size), size)
    before = compute_consensus(answers, size)
    after = compute_consensus([answer.to_task_order(order) for answer in rng.sample(answers, len(answers))], size)
    assert after.pairs == sorted((order[winner], order[loser]) for winner, loser in before.pairs)
    assert [after.ranks[index] for index in order] == before.ranks
    assert all(before.ranks[winner] < before.ranks[loser] for winner, loser in before.pairs)
    assert all(answer.to_task_order(order).to_display_order(order) == answer for answer in answers)


@given(make_rankings_strategy(4, min_size=2, max_size=2))
def test_tau_x_is_emond_and_masons(answers):
    a, b = (answer.ranks for answer in answers)
    products = [(1 if a[i] <= a[j] else -1) * (1 if b[i] <= b[j] else -1) for i, j in permutations(range(4), 2)]
    assert tally.compute_tau_x(*(dict(answer.iter_pair_verdicts(4)) for answer in answers)) == pytest.approx(
        sum(products) / 12
    )


@pytest.mark.parametrize("seed", range(5))
def test_alpha_equals_the_reference_library_with_missing_answers(seed):
    rng, totals, units = random.Random(seed), tally.Tally(), []
    for _ in range(30):
        size = rng.randint(2, 5)
        answers = [
            SubmittedRanking(to_dense_ranks([i + rng.randint(0, 2) for i in range(size)]))
            for _ in range(rng.randint(1, 5))
        ]
        totals.update(tally.count_coincidences(answers, size))
        for verdicts in zip(*(dict(answer.iter_pair_verdicts(size)).values() for answer in answers), strict=True):
            unit = np.array([*verdicts, *[np.nan] * (5 - len(verdicts))])
            units += [unit, 0 - unit]
    expected = krippendorff.alpha(np.array(units).T, level_of_measurement="nominal")
    assert metrics.compute_alpha(totals).value == pytest.approx(expected, abs=1e-9)


def test_alpha_is_undefined_without_two_different_verdicts():
    assert metrics.compute_alpha({}) is None
    assert metrics.compute_alpha(tally.count_coincidences([SubmittedRanking((0, 0))] * 2, 2)) is None


@given(st.lists(make_rankings_strategy(3, min_size=2, max_size=3), min_size=1, max_size=4), st.randoms())
def test_alpha_does_not_depend_on_the_order_of_the_responses(tasks, rng):
    before, after = tally.Tally(), tally.Tally()
    for answers in tasks:
        order = rng.sample(range(3), 3)
        before.update(tally.count_coincidences(answers, 3))
        after.update(tally.count_coincidences([answer.to_task_order(order) for answer in answers], 3))
    assert metrics.compute_alpha(before) == metrics.compute_alpha(after)


def test_adaptive_overlap_asks_again_only_after_a_disagreement():
    yes, no = SubmittedRanking((0, 1)), SubmittedRanking((1, 0))
    given_so_far = [], [yes], [yes, yes], [yes, no], [yes, no, no], [yes, no, no, no], [yes, no, yes, no, yes]
    assert [count_required_answers(answers, 2, 5, adaptive=True) for answers in given_so_far] == [2, 2, 2, 3, 4, 4, 5]
    assert count_required_answers([yes, yes], 2, 5, adaptive=False) == 5


def test_adaptive_overlap_of_three_is_as_accurate_and_cheaper():
    row = simulate(2, 0.5, 200)[0]
    assert row["adaptive"] == row["fixed"]
    assert row["cost"] < 2.5


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({}, "Rank the responses"),
        ([0, 1], "JSON object"),
        ({"ranks": [0]}, "each of the 2"),
        ({"ranks": [0, 2]}, "from 0 to 1"),
        ({"ranks": [0, True]}, "whole numbers"),
        ({"ranks": [0, 1], "flagged": [-1]}, "flags"),
        ({"rewrite": " two\n"}, "same as one of the responses"),
        ({"rewrite": "x" * 50_001}, "limit is 50,000"),
        ({"rewrite_calls": "[1"}, "not a tool call"),
        ({"all_bad": True, "criteria": {"tone": [1, 2]}}, "no criterion named tone"),
        ({"all_bad": True, "comment": "a\0"}, "NUL"),
    ],
)
def test_a_bad_answer_is_refused_with_its_cause(data, cause):
    with pytest.raises(Refused, match=cause):
        parse_answer(data, {"context": [], "responses": [{"text": "one"}, {"text": "two"}]})
