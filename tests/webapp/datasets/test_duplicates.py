import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.datasets import generate_prose, make_ranking, make_system_turn, make_user_turn
from training.records import Record, Response
from webapp.datasets.curation.duplicates import DuplicateFinder, find_duplicates

INSTRUCTION = generate_prose(-1, 60)


def classify_duplicates(*records):
    finder = DuplicateFinder()
    for record in records:
        finder.add(record)
    return ["exact" if exact else "near" if near else "" for exact, near in zip(*finder.find(), strict=True)]


def test_duplicates_are_found_by_the_answer_and_not_the_reasoning():
    first = make_ranking("What is 7 + 3?", generate_prose(0))
    reasoned = Record(first.context, [Response(generate_prose(0), reasoning=generate_prose(1, 500))])
    respelled = make_ranking("what is  7+3", generate_prose(0).upper())
    other_answer = Record(first.context, [Response(generate_prose(2), reasoning=generate_prose(1, 500))])
    edited = make_ranking("What is 7 + 3?", generate_prose(0) + " indeed")
    assert classify_duplicates(first, reasoned, respelled, other_answer, edited) == ["", "exact", "exact", "", "near"]


def test_records_that_teach_something_else_are_no_duplicates():
    passage, a, b = generate_prose(0, 200), generate_prose(1), generate_prose(2)
    calls = [[{"type": "function", "function": {"name": "f", "arguments": {"x": x}}}] for x in (1, 2)]
    groups = [
        [make_ranking(f"{passage} Who is {name}?", name) for name in ("x", "y")],
        [make_ranking(passage, a, b), make_ranking(passage, b, a)],
        [make_ranking(passage, "The winner", loser) for loser in ("One loser", "Another")],
        [make_ranking(question, passage) for question in ("Who are you?", "Your name, please")],
        [Record([make_user_turn("Q")], [Response(a, bad=bad)]) for bad in (False, True)],
        [Record([make_system_turn(passage), make_user_turn(text)], [Response("Yes")]) for text in ("One?", "Two?")],
        [Record([make_user_turn("Q")], [Response("", tool_calls=tool_calls)]) for tool_calls in calls],
        [make_ranking(passage, f"The largest city of that country is {city}.") for city in ("Sydney", "Perth")],
        [make_ranking(f"{passage} {review}", "positive") for review in ("A sturdy little kettle", "Lovely warm socks")],
    ]
    for records in groups:
        assert find_duplicates(records) == [None, None]


@pytest.mark.parametrize(
    "variants",
    [
        ("x != y", "x = y"),
        ("1.25", "1,25"),
        ("7 + 3", "7 - 3"),
        ("a < b", "a > b"),
        ("it costs -4", "it costs 4"),
        ("it is safe", "it isn't safe"),
        ("three eggs", "four eggs"),
        (".5", "5"),
    ],
)
def test_a_number_an_operator_or_a_negation_is_never_a_small_edit(variants):
    for before in "", INSTRUCTION:
        assert find_duplicates(make_ranking(f"{before} {text}", "Yes") for text in variants) == [None, None]


def test_text_that_many_records_share_is_no_evidence():
    words = [f"word{number}" for number in range(30)]
    records = [make_ranking(f"{INSTRUCTION} {word}", "positive") for word in words]
    long_review = generate_prose(5, 30)
    records += [make_ranking(f"{INSTRUCTION} {long_review} {ending}", "positive") for ending in ("", "thanks")]
    assert find_duplicates(records) == [None] * 31 + [30]


def test_word_problems_from_one_template_all_stay():
    rng = random.Random(0)
    numbers = {(rng.randrange(99), rng.randrange(99)) for _ in range(300)}
    records = [make_ranking(f"{INSTRUCTION} Add {a} to {b}.", f"{INSTRUCTION} {a + b}") for a, b in numbers]
    assert find_duplicates([*records, records[7]]) == [None] * len(records) + [7]


def test_many_exact_copies_do_not_make_a_text_boilerplate():
    records = [make_ranking(INSTRUCTION, "A")] * 20 + [make_ranking(f"{INSTRUCTION} please", "A")]
    assert classify_duplicates(*records) == ["", *["exact"] * 19, "near"]


@given(st.lists(st.text("ab1 <>.", max_size=8), max_size=8))
def test_a_repeated_record_is_always_found_and_originals_come_earlier(prompts):
    originals = find_duplicates(make_ranking(prompt) for prompt in prompts * 2)
    assert None not in originals[len(prompts) :]
    assert all(original is None or original < index for index, original in enumerate(originals))
