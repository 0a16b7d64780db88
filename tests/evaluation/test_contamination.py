from hypothesis import given
from hypothesis import strategies as st

from evaluation.contamination import ContaminationIndex, Overlap, find_overlaps


def make_passage(name, length):
    return " ".join(f"{name}{i}" for i in range(length))


@given(st.integers(0, 27), st.integers(1, 13))
def test_thirteen_shared_words_are_found_anywhere_and_fewer_are_not(start, length):
    planted = make_passage("q", 40).split()[start : start + length]
    text = f"Before it, {', '.join(planted).upper()}!\nAnd after."
    overlaps = find_overlaps(
        [[make_passage("other", 40)], [make_passage("q", 40)]], [("clean@1", make_passage("x", 50)), ("leaky@2", text)]
    )
    assert overlaps == ({1: Overlap("leaky@2", " ".join(planted))} if length == 13 else {})


def test_a_short_passage_must_occur_whole():
    items = [[make_passage("a", 9)], [make_passage("b", 10)], ["Which is true?"]]
    assert set(find_overlaps(items, [("v", f"{make_passage('a', 9)} {make_passage('b', 9)} Which is true?")])) == {0}


def test_a_short_question_is_found_where_it_fills_its_lines_and_a_short_answer_is_not():
    questions = ["Capital of France?", "What is 7 + 3?", "Translate:\n\nthe cat", "Who wrote Emma?", "Which is true?"]
    items = [*([question, "Paris"] for question in questions), ["Which is true?", "Neither"]]
    training = ["Question: capital of france\nParis", "What is 7 - 3?\n4", "Translate:\nthe cat\nle chat"]
    training += ["I asked who wrote Emma and left.", "Which is true?\nBoth"]
    overlaps = find_overlaps(items, [("v", text) for text in training])
    assert {item: overlap.text for item, overlap in overlaps.items()} == {
        0: "Question: capital of france",
        2: "Translate: the cat",
    }
    index = ContaminationIndex([*items, [make_passage("long", 20)]])
    assert [index.has_overlap(text) for text in (training[0], make_passage("long", 15), training[1]) * 2] == [
        1,
        1,
        0,
    ] * 2


def test_a_template_is_no_overlap_but_a_paragraph_that_many_questions_share_is():
    templated = [[f"{make_passage('t', 15)} {make_passage(f'own{i}x', 5)}"] for i in range(12)]
    assert find_overlaps(templated, [("v", make_passage("t", 15))]) == {}
    assert (
        len(
            find_overlaps([[make_passage("p", 30), f"question {i}"] for i in range(12)], [("v", make_passage("p", 30))])
        )
        == 12
    )


def test_text_without_spaces_is_found():
    sentence = "太阳系中离太阳最近的行星是哪一颗行星"
    assert set(find_overlaps([[sentence]], [("v", f"问题：{sentence}？")])) == {0}
