from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evaluation.judge import read_verdict
from evaluation.scoring import overlap
from evaluation.scoring.programs import extract_code
from evaluation.scoring.text import extract_final_number, extract_last_boxed, score_squad


def test_squad_takes_the_best_reference_and_ignores_articles_and_punctuation():
    assert score_squad("The Eiffel Tower.", ["a tower", "eiffel tower"]) == (1, 1)
    assert score_squad("tall iron tower", ["the iron tower of Paris"]) == (0, pytest.approx(4 / 7))
    assert (score_squad("", []), score_squad("Paris", []), score_squad("", ["Paris"])) == ((1, 1), (0, 0), (0, 0))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3 + 4 = 7\n#### 1,200", 1200),
        ("So she pays $1,200.00.", 1200),
        ("The answer is 18 eggs, over 7 days.", 18),
        ("Answer: 9 * 2 = 18", 18),
        (r"Thus $\boxed{\frac{36}{2}}$ in 3 steps", 18),
        (r"\boxed{\$1{,}200}", 1200),
        ("#### Step 1\nThat leaves 5", 5),
        ("#### 1. Count\nThat leaves 5", 5),
        ("It falls to -4", -4),
        ("a loss of -$4", -4),
        ("what is left is 9-4", 4),
        ("half is .5", Fraction(1, 2)),
        ("1/0", None),
        ("no idea", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number(text, value):
    assert extract_final_number(text) == value


@given(st.text(alphabet="0123456789,.-$/ #\\boxed{}fr\n"))
def test_any_text_gives_a_number_or_none(text):
    assert isinstance(extract_final_number(text), Fraction | None)


def test_the_last_box_may_hold_braces():
    assert extract_last_boxed(r"\boxed{1} or \boxed{\left\{ \frac{1}{2} \right.}") == r"\left\{ \frac{1}{2} \right."
    assert extract_last_boxed(r"\boxed{1") is None


@pytest.mark.parametrize("text", ["the cat sat on the mat", "кошка сидела на новом ковре", "猫坐在垫子上睡觉"])
def test_a_text_overlaps_itself_fully_in_any_script(text):
    assert {overlap.compute_chrf(text, ["other", text]), *overlap.compute_rouge(text, [text]).values()} == {1}


def test_overlap_worked_out_by_hand():
    assert overlap.compute_rouge("a b c d", ["a b d"]) == pytest.approx(
        {"rouge1": 6 / 7, "rouge2": 0.4, "rougeL": 6 / 7}
    )
    pooled = overlap.compute_corpus_scores(["a b c d e", "f g h i"], [["x", "a b c d z"], ["f g h i"]])
    assert pooled["corpus_bleu"] == pytest.approx((8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25)


@pytest.mark.parametrize(
    ("reply", "opened"),
    [
        ("def f(): 1\n", False),
        ("def f(): 1\n```\nThat is all.\n```python\nf()\n```", True),
        ("Here:\n```python\ndef f(): 1\n```\nUse it:\n```python\nf()\n```", False),
        ("Here:\n```python\ndef f(): 1\n```", True),
        ("```sh\npip install x\n```\n```\ndef f(): 1\n", False),
    ],
)
def test_the_code_of_a_reply(reply, opened):
    assert extract_code(reply, opened=opened) == "def f(): 1\n"


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("A is wordy.\n**Verdict:** B", "B"),
        ("Verdict: A. On reflection, verdict: Response B", "B"),
        ("B", "B"),
        ("A better one exists.", None),
        ("The verdict is a hard one.", None),
        ("Verdict: Both", None),
    ],
)
def test_a_verdict_is_read_or_missing_never_guessed(reply, verdict):
    assert read_verdict(reply, ("A", "B")) == verdict
