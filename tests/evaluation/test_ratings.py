import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.rating_coverage import Arena, measure_coverage
from evaluation.ratings import MAX_MODELS, PairOutcome, fit_ratings
from inference.errors import Refused

names = st.sampled_from("abcdef")
fields = st.tuples(names, names, st.sampled_from([0, 0.5, 1]), st.integers(1, 10**5))
outcomes = st.lists(fields.map(lambda values: PairOutcome(*values)), max_size=20)


def rate_by_name(votes):
    return {entry.model: entry for entry in fit_ratings(votes).ratings}


def test_three_to_one_is_worth_191_points_and_a_tie_is_half_a_win():
    for votes in (
        [PairOutcome("a", "b", 1, 300), PairOutcome("a", "b", 0, 100)],
        [PairOutcome("a", "b", 1, 200), PairOutcome("b", "a", 0.5, 200)],
    ):
        a, b = fit_ratings(votes).ratings
        assert a.rating - b.rating == pytest.approx(400 * math.log10(3), abs=0.01)
        assert (a.model, a.rank, b.rank, a.votes) == ("a", 1, 2, 400)


def test_the_interval_of_an_even_match_is_the_binomial_one():
    a, _ = fit_ratings([PairOutcome("a", "b", 1, 200), PairOutcome("a", "b", 0, 200)]).ratings
    gap_error = 1 / math.sqrt(400 / 4)
    assert a.high - a.rating == pytest.approx(1.96 * gap_error / 2 * 400 / math.log(10), abs=0.01)


def test_an_unbeaten_model_is_finite_and_ahead_once_the_votes_show_it():
    assert [entry.rank for entry in fit_ratings([PairOutcome("a", "b", 1, 2)]).ratings] == [1, 1]
    a, b = fit_ratings([PairOutcome("a", "b", 1, 20)]).ratings
    assert (a.rank, b.rank) == (1, 2)
    assert a.high < 2000


def test_ties_alone_leave_an_interval():
    for entry in fit_ratings([PairOutcome("a", "b", 0.5, 50)]).ratings:
        assert entry.rating == 1000
        assert entry.high - entry.low > 10


def test_models_with_no_chain_between_them_are_ranked_apart():
    rated = rate_by_name([PairOutcome("a", "b", 1, 90), PairOutcome("x", "y", 1, 90), PairOutcome("y", "z", 1, 90)])
    assert {name: entry.group for name, entry in rated.items()} == {"x": 1, "y": 1, "z": 1, "a": 2, "b": 2}
    assert (rated["a"].rank, rated["x"].rank) == (1, 1)


def test_style_control_takes_out_a_preference_for_length():
    draw = random.Random(0)
    votes = []
    for _ in range(4000):
        longer = math.tanh(draw.gauss(0.5, 0.6))  # the two are equally good, but "wordy" writes more
        votes.append(PairOutcome("wordy", "terse", draw.random() < 1 / (1 + math.exp(-2 * longer)), style=(longer, 0)))
    assert rate_by_name(vote._replace(style=()) for vote in votes)["wordy"].low > 1040
    board = fit_ratings(votes)
    assert all(entry.low < 1000 < entry.high for entry in board.ratings)
    (length, margin), (absent, _) = board.style
    assert length - margin > 150
    assert absent == 0


def test_head_to_head_counts_both_seatings():
    board = fit_ratings(
        [PairOutcome("a", "b", 1, 3), PairOutcome("b", "a", 0.5), PairOutcome("b", "a", 1), PairOutcome("a", "a", 1)]
    )
    assert board.head_to_head == {("a", "b"): (3.5, 5), ("b", "a"): (1.5, 5)}


def test_too_many_models_are_refused():
    with pytest.raises(Refused, match="1,001 models"):
        fit_ratings(PairOutcome("a", str(i), 1) for i in range(MAX_MODELS))


@given(outcomes, st.randoms())
def test_ratings_are_sound_and_ignore_order_and_seating(votes, draw):
    rated = rate_by_name(votes)
    mixed = [PairOutcome(v.b, v.a, 1 - v.score, v.votes) if draw.random() < 0.5 else v for v in votes]
    draw.shuffle(mixed)
    for name, other in rate_by_name(mixed).items():
        entry = rated[name]
        assert (other.rating, other.low) == pytest.approx((entry.rating, entry.low), abs=1e-3)
        assert -math.inf < entry.low < entry.rating < entry.high < math.inf
        group = [peer for peer in rated.values() if peer.group == entry.group]
        assert sum(peer.rating for peer in group) / len(group) == pytest.approx(1000, abs=1e-3)
        assert entry.rank == 1 + sum(peer.low > entry.high for peer in group)


@pytest.mark.parametrize("arena", [Arena(8, 400), Arena(8, 400, ties=0.6), Arena(8, 100, ranked=5)])
def test_intervals_cover_about_95_percent(arena):
    assert 0.93 <= measure_coverage(arena, trials=150) <= 0.97
