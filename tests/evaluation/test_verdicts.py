import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evaluation.verdict import Metric, Verdict, compute_verdict, compute_vote_verdict

PASS_RATE = Metric("pass rate")


def compare_counts(both_right, only_model, only_baseline, **options):
    scores = [1] * (both_right + only_model) + [0] * only_baseline
    baseline_scores = [1] * both_right + [0] * only_model + [1] * only_baseline
    return compute_verdict(scores, baseline_scores, PASS_RATE, baseline="hosted", **options)


@pytest.mark.parametrize(
    ("counts", "margin", "outcome"),
    [
        ((30, 10, 0), 0, "better"),
        ((30, 0, 10), 0.02, "worse"),
        ((400, 0, 0), 0, "unclear"),
        ((400, 0, 0), 0.02, "no_worse"),
        ((20, 0, 0), 0.02, "unclear"),
        ((2000, 0, 10), 0.02, "no_worse"),
    ],
)
def test_the_outcome_follows_the_interval_and_the_margin(counts, margin, outcome):
    verdict = compare_counts(*counts, margin=margin)
    assert (verdict.outcome, verdict.passed) == (outcome, outcome in ("better", "no_worse"))
    assert Verdict.from_json(json.loads(json.dumps(verdict.to_json()))) == verdict


def test_the_label_names_the_metric_and_a_lower_loss_is_not_better():
    assert compare_counts(400, 0, 0, margin=0.02).label == "No worse than hosted within 2 points: pass rate"
    loss = Metric("loss", bounded=False, higher_is_better=False, is_loss=True)
    verdict = compute_verdict([1.0, 1.1] * 5, [2.0] * 10, loss)
    assert (verdict.label, verdict.tone) == ("Lower loss", "")


@pytest.mark.parametrize("count", [50, 100, 300])
def test_a_model_that_is_worse_by_the_margin_rarely_passes(count):
    rng = random.Random(count)
    losses = [sum(rng.random() < 0.02 for _ in range(count)) for _ in range(400)]
    assert sum(compare_counts(count - lost, 0, lost, margin=0.02).passed for lost in losses) / 400 <= 0.05


def test_clearly_more_degenerate_answers_are_worse_whatever_the_score():
    loops = compare_counts(0, 16, 0, degenerate=[True] * 12 + [False] * 4, baseline_degenerate=[False] * 16)
    assert (loops.label, loops.passed) == ("Worse: degenerate answers", False)
    assert compare_counts(0, 16, 0, degenerate=[True] + [False] * 15, baseline_degenerate=[False] * 16).passed


@given(st.lists(st.tuples(*[st.sampled_from([0, 0.5, 1])] * 2), min_size=1, max_size=30))
def test_an_interval_has_width_and_agrees_with_the_outcome(pairs):
    verdict = compute_verdict(*zip(*pairs, strict=True), PASS_RATE)
    if verdict.low is not None:
        assert verdict.low <= verdict.value <= verdict.high and verdict.high - verdict.low > 0.01
        assert verdict.significant == (not verdict.low <= 0 <= verdict.high) or verdict.test == "sign test"


def test_votes_give_the_same_outcomes():
    outcomes = [compute_vote_verdict(*votes).outcome for votes in ((9, 1, 0), (0, 1, 9), (3, 0, 2), (0, 0, 0))]
    assert outcomes == ["better", "worse", "unclear", "unclear"]
