"""Marking by meaning."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evaluation.scoring.expected import match_answers, match_expected
from inference.messages import make_assistant_message
from tests.support.requirements import require_program
from tests.support.rubrics import make_prompt

CAPITAL = "What is the capital of France?"
FRAGMENTS = "0|1|,|.|$|%|#|a |no|or|one|half|the|and|?|ß|İ| |\n"
CASES = {
    # (question, expected answer): (replies that match, replies that do not)
    (CAPITAL, "Paris"): (
        [
            *("paris.", "The capital of France is **Paris**.", "Let me think. The answer is Paris.", "Paris, France"),
            *(
                "<answer>Paris</answer>",
                r"\boxed{\text{Paris}}",
                "It's Paris, a city on the Seine.",
                "Paris, not Lyon.",
            ),
            *("It is not Lyon but Paris.", "Sure! Paris is the capital, and it has two million people."),
        ],
        [
            *(
                "It is not Paris.",
                "It isn't Paris",
                "Paris is not the capital.",
                "Paris or Lyon",
                "Lyon, or maybe Paris",
            ),
            *(
                "Lyon, Paris, Nice",
                "Paris and Lyon",
                "Is it Paris?",
                "Candidates:\n- Paris\n- Lyon",
                "",
                "Paris Hilton",
            ),
            *("The capital of France is Lyon. Paris is bigger.", "It could be Paris.", "Parisian", "Paris\nLyon\nNice"),
        ],
    ),
    ("Who wrote Hamlet?", "William Shakespeare"): (
        ["Hamlet was written by William Shakespeare.", "It is by William Shakespeare and dates from about 1600."],
        ["Hamlet was not written by William Shakespeare.", "Either William Shakespeare or Christopher Marlowe."],
    ),
    ("Who wrote Hamlet?", "Shakespeare"): (["William Shakespeare did.", "It is one of Shakespeare's plays."], []),
    ("Which capital?", "Bern"): (
        ["Many think it is Zurich, but it is Bern."],
        ["Many think it is Bern, but it is Zurich.", "Bern; Zurich; Geneva", "Es ist nicht Bern."],
    ),
    ("法国的首都是哪里？", "巴黎"): (["法国的首都是巴黎。"], ["不是巴黎。"]),
    ("How many legs has a spider?", "8"): (
        ["It has 8 legs and 2 fangs."],
        ["6 or 8 legs", "It has 6 legs and 8 eyes."],
    ),
    ("Paris or Lyon?", "Paris"): (["Paris.", "It is Paris."], ["Paris or Lyon", "Lyon is nicer than Paris"]),
    ("Which city?", "York"): (["They live in York."], ["They live in New York."]),
    ("Which river?", "Nile"): (["the Nile.", "The Nile is the longest."], []),
    ("Refund me", "I cannot promise a refund"): (["I can't promise a refund."], ["I can promise a refund"]),
    ("My billing page is blank", "billing"): (["Billing", "Queue: billing"], ["billing, shipping", "billing_error"]),
    ("Where is my card?", "card_arrival"): (["Card arrival"], ["card_arrival_late", "card"]),
    ("Which language?", "C++"): (["It is written in C++."], ["C", "C#"]),
    ("Pick one", "A"): (["A", "(A)", "A) Paris", "The answer is A."], ["A good choice is B", ""]),
    ("Is it safe?", "No"): (["No, it is not.", "no"], ["Yes, there is no risk.", "Yes or no", "No idea"]),
    ("When?", "1914-1918"): (["It lasted 1914-1918."], ["1918", "-4"]),
    ("What is 9 times 2?", "18"): (
        [
            *("So she makes $18.00 a day.", "Eighteen.", "18 is 9 times 2.", "9 * 2 = 18", "It is 18, not 20."),
            *(
                "<answer>18</answer> I tried 7 ways.",
                "#### 18\n\nQuestion: And 2 plus 3?\n#### 5",
                r"\boxed{18 \text{ eggs}}",
            ),
        ],
        [
            "18 less 2 is 16",
            "It is not 18.",
            "17 or 18",
            "16, 17, 18",
            r"\boxed{18, 19}",
            "180",
            "-18",
            "1.8",
            "eighty",
        ],
    ),
    ("How many?", "one hundred and twenty-one"): (["121", "One hundred twenty one pegs"], ["one hundred"]),
    ("How many?", "1"): (["There is one moon."], ["No one knows."]),
    ("How much?", "2500000"): (["About 2.5 million.", "$2,500,000", "2.5e6"], ["2.5"]),
    ("What share?", "0.5"): (["50%", r"\boxed{\frac12}", "1/2", "one half", "0.50"], ["5", "50"]),
    ("Which point?", "(1,2)"): ([r"\boxed{(1, 2)}"], []),
    ("Route it", '{"queue":"other","ids":[1,2]}'): (
        ['{"ids": [1.0, 2], "queue": "other"}', 'Here:\n```json\n{"queue": "other", "ids": [1, 2]}\n```'],
        ['{"queue": "other"}', '{"queue": "other", "ids": [2, 1]}', '{"queue": "other", "ids": [true, 2]}', "other"],
    ),
}


@pytest.mark.parametrize(("question", "expected"), CASES)
def test_replies_are_marked_by_meaning(question, expected):
    matching, others = CASES[question, expected]
    results = match_answers([(reply, [expected], question) for reply in matching + others])
    assert dict(zip(matching + others, results, strict=True)) == {
        reply: reply in matching for reply in matching + others
    }


def test_formulas_are_compared_in_the_sandbox(monkeypatch):
    require_program("bwrap")
    cases = [(r"\boxed{2\sqrt{3}}", "3"), (r"\boxed{5^2}", "2"), (r"\boxed{5^2}", "25"), (r"\boxed{1+x}", "x+1")]
    cases = [(reply, [expected], "") for reply, expected in cases]
    assert match_answers(cases) == [False, False, True, True]
    monkeypatch.setenv("PATH", "")
    assert match_answers([cases[0], ("3", ["3"], "")]) == [None, True]


def test_tool_calls_match_by_name_and_arguments_in_any_order():
    def make_reply(*cities):
        calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
        return make_assistant_message("", tool_calls=calls)

    record = make_prompt("Weather?", answer=json.dumps(make_reply("Oslo", "Rome")["tool_calls"]))
    replies = [
        make_reply("Rome", "Oslo"),
        make_reply("Oslo"),
        make_reply("Oslo", "Oslo"),
        make_assistant_message("Oslo"),
    ]
    assert match_expected([(record, reply) for reply in replies]) == [True, False, False, False]


@given(st.lists(st.sampled_from(FRAGMENTS.split("|"))).map("".join))
def test_any_text_matches_itself_and_can_be_marked(text):
    assert match_answers([(text, [text], "")]) == [bool(text.strip())]
    assert match_answers([(text, ["Paris"], text), ("Paris", [text], ""), (text, ["77"], text)]) == [False] * 3
