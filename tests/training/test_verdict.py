import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from training import verdict
from training.verdict import AnswerPair

CHANGED = [AnswerPair("q", "old", "new")] * 4


def compare_scores(before, after, answers=CHANGED, **options):
    return verdict.load_comparison(
        json.loads(json.dumps({"comparison": verdict.compare(before, after, answers, **options)}))
    )


def test_the_interval_is_the_paired_t_interval():
    random = np.random.default_rng(0)
    before = random.normal(2, 1, 30)
    after = before + random.normal(-0.2, 0.1, 30)
    comparison = compare_scores({"loss": before.tolist()}, {"loss": after.tolist()})
    assert comparison.interval == pytest.approx(stats.ttest_rel(after, before).confidence_interval(), abs=1e-5)
    assert comparison.verdict == "better" and "4 of 4 answers changed" in comparison.explanation


def test_a_handful_of_prompts_is_too_few_however_bad():
    comparison = compare_scores({"loss": [1.0] * 4}, {"loss": [2.0, 2.1, 2.0, 2.1]})
    assert (comparison.verdict, comparison.label) == ("unclear", "Too few examples to tell")


def test_a_better_score_with_the_same_answers_is_not_a_better_model():
    same = [AnswerPair("q", "Paris.", "Paris.")] * 19 + CHANGED[:1]
    comparison = compare_scores({"accuracy": [0.5] * 10}, {"accuracy": [1.0] * 10}, same)
    assert (comparison.verdict, comparison.label) == ("unclear", "Answers hardly changed")
    assert "1 of 20 answers changed" in comparison.explanation


def test_an_overconfident_loss_does_not_outweigh_accuracy():
    before, after = {"loss": [0.69] * 10, "accuracy": [0.5] * 10}, {"loss": [0.9] * 10, "accuracy": [0.75, 0.85] * 5}
    assert compare_scores(before, after).verdict == "better"


def test_a_model_that_did_not_change_gets_a_verdict_one_time_in_twenty():
    random = np.random.default_rng(0)
    runs = [compare_scores(*({"loss": random.normal(2, 1, 12).tolist()} for _ in "ab")).verdict for _ in range(600)]
    assert 0.02 < 1 - runs.count("unclear") / len(runs) < 0.08


def test_the_error_of_an_estimated_measure_widens_the_interval():
    scores = {"win_rate": [0.5] * 10}, {"win_rate": [0.59, 0.61] * 5}
    assert (compare_scores(*scores).verdict, compare_scores(*scores, model_error=0.1).verdict) == ("better", "unclear")


@given(st.lists(st.tuples(st.floats(0, 10), st.floats(0, 10)), min_size=1, max_size=20))
def test_swapping_before_and_after_swaps_the_verdict(scores):
    before, after = ({"loss": list(side)} for side in zip(*scores, strict=True))
    opposite = {"better": "worse", "worse": "better", "unclear": "unclear"}
    assert compare_scores(after, before).verdict == opposite[compare_scores(before, after).verdict]


def test_a_result_of_the_first_release_is_unclear_and_keeps_its_samples():
    old = verdict.load_comparison({"worse": True, "samples": [{"prompt": "q", "before": "a", "after": "b"}]})
    assert (old.verdict, old.changed) == ("unclear", 1)


def test_a_lower_loss_is_not_called_better_and_checked_answers_decide_instead():
    losses = {"loss": [2.0] * 10}, {"loss": [1.0, 1.1] * 5}
    assert compare_scores(*losses).label == "Lower loss"
    wrong = [AnswerPair("q", "old", "new", expected="billing", before_correct=False, after_correct=False)] * 10
    assert compare_scores(*losses, wrong).label == "No correct answers"
    right = [replace(pair, after_correct=True) for pair in wrong]
    assert compare_scores(*losses, right).label == "Better: correct answers"


def test_a_collapsed_run_of_the_second_release_is_worse_and_its_interval_has_width():
    answers = [{"prompt": "q", "before": "It is in Paris.", "after": "the cat " * 24}] * 12
    stored = {"measure": "accuracy", "prompts": 10, "before": 0.5, "after": 1.0, "interval": [0.499999, 0.500001]}
    comparison = verdict.load_comparison({"comparison": stored | {"answers": answers}})
    assert (comparison.label, comparison.range[0] < 0.7) == ("Worse: degenerate answers", True)
    assert [pair.trained_on for pair in comparison.answers].count(True) == 2
