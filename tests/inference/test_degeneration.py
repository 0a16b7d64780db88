import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference.degeneration import count_degenerate, find_degeneration

PROSE = "The parcel left our warehouse on Monday, and the courier expects to deliver it before the end of the week."
TABLE = "| Port | Ships |\n|------------|------------|\n| Hull | 4 |\n| Leith | 7 |\n| Dover | 9 |\n| Cork | 2 |"
CODE = "Set each cell:\n```python\n" + "row.append(0)\nprint(row)\n" * 12 + "```"


@pytest.mark.parametrize(
    "text",
    [
        "7",
        "Yes.",
        "No, no, no.",
        "1000000000000",
        PROSE,
        TABLE,
        CODE,
        "Summary\n========================\n" + PROSE,
        json.dumps([{"name": name, "active": True} for name in ("Hull", "Leith", "Dover", "Cork", "Brest")]),
        "包裹已于周一离开仓库，快递员预计在本周末之前送达。",
        "Merci, à bient\ufffd",
    ],
)
def test_ordinary_answers_are_not_degenerate(text):
    assert find_degeneration(text) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "empty"),
        (" \n\n", "empty"),
        ("Arr, " + "matey, " * 9, "repetition"),
        ("I can help with that. " * 4, "repetition"),
        (PROSE + " It is on its way." * 4, "repetition"),
        ("!" * 40, "repetition"),
        ("The answer is 0." + "3" * 60, "repetition"),
        ("我很好谢谢你" * 5, "repetition"),
        ("```python\n" + "print(row)\nrow.append(0)\n" * 12, "repetition"),
        ("a\ufffd\x01b\ufffdc d", "garbled"),
    ],
)
def test_degenerate_answers_are_named(text, expected):
    assert find_degeneration(text) == expected


@given(st.lists(st.text("abcdefgh", min_size=1, max_size=8), min_size=1, max_size=12), st.integers(15, 400))
def test_any_phrase_that_loops_is_found(words, repeat_count):
    assert count_degenerate([PROSE, " ".join(words * repeat_count)]) == 1
