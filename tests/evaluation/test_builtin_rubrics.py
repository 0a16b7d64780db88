"""The built-in rubrics as rewards, and the judge's labels and rankings."""

import pytest

from evaluation.judge import Judge
from evaluation.rubrics.builtin import get_builtin_rubric
from evaluation.rubrics.scoring import RubricScorer
from inference.errors import Refused
from inference.messages import make_assistant_message
from tests.support.benchmarks import make_endpoint_model, make_judge_script
from tests.support.requirements import require_program
from training.records import Record, Response

CONTEXT = [{"role": "user", "content": "Well?"}]


def make_call(city):
    return {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


def build_scorer(name, judge=None):
    return RubricScorer(get_builtin_rubric(name), judge)


def compute_rewards(name, record, *replies):
    return build_scorer(name)([(record, make_assistant_message(reply)) for reply in replies])


@pytest.mark.parametrize(
    ("record", "right", "wrong"),
    [
        (Record(CONTEXT, meta={"answer": 18}), "So she makes $18.00 a day.", "18 less 2 is 16"),
        (Record(CONTEXT, [Response("9 * 2 = 18\n#### 18")]), "The answer is 18, from 9 eggs.", "9"),
        (Record(CONTEXT, [Response("Lyon", 1), Response("Paris.")]), "I think so. Answer: **paris**", "Lyon"),
        (Record(CONTEXT, meta={"Ground Truth": ["USA", "America"]}), r"\boxed{America}", "USA or Canada"),
    ],
)
def test_the_right_answer(record, right, wrong):
    assert compute_rewards("answer", record, right, wrong, "") == [1, 0, 0]


def test_reasoning_earns_nothing_and_tool_calls_must_match():
    checker, record = build_scorer("answer"), Record(CONTEXT, [Response("", tool_calls=[make_call("Oslo")])])
    assert checker([(Record(CONTEXT, meta={"answer": "4"}), make_assistant_message("No idea", "It is 4"))]) == [0]
    assert checker(
        [(record, make_assistant_message("", tool_calls=[make_call(city)])) for city in ("Oslo", "Rome")]
    ) == [1, 0]
    assert (checker.applies_to(record), checker.applies_to(Record(CONTEXT))) == (True, False)


def test_formulas_and_programs_are_checked_in_the_sandbox():
    require_program("bwrap")
    half = Record(CONTEXT, meta={"solution": r"Halve it: $\boxed{\frac{1}{2}}$"})
    assert compute_rewards("answer", half, "It is $0.5$.", r"\boxed{2}") == [1, 0]
    good, bad = "Sure:\n```python\ndef twice(x):\n    return 2 * x\n```", "def twice(x):\n    return x"
    for meta in (
        {"test_list": '["assert twice(2) == 4"]'},
        {"test": "def check(f):\n    assert f(2) == 4", "entry_point": "twice"},
        {"tests": "def test_it():\n    assert twice(2) == 4"},
    ):
        assert compute_rewards("tests", Record(CONTEXT, meta=meta), good, bad) == [1, 0]


def test_json_must_fit_the_schema():
    record = Record(CONTEXT, meta={"schema": '{"type": "object", "required": ["a"]}'})
    replies = ['{"a": 1}', '```json\n{"a": 1}\n```', '{"b": 1}', 'Here: {"a": 1}', '{"a": NaN}', "[" * 10**5]
    assert compute_rewards("json", record, *replies) == [1, 1, 0, 0, 0, 0]
    assert compute_rewards("json", Record(CONTEXT), "[1]", "1") == [1, 0]
    assert not build_scorer("json").applies_to(Record(CONTEXT, meta={"schema": {"type": "nonesuch"}}))
    with pytest.raises(Refused, match="not part of it"):
        compute_rewards("json", Record(CONTEXT, meta={"schema": {"$ref": "other.json"}}), "{}")


def test_a_judge_rewards_labels_and_ranks_by_the_guidelines(mock_endpoint):
    def decide(case):
        if "response" in case:
            return {"Good": "5", "Poor": "2", "Rude": "not safe"}.get(case["response"], "?")
        return "A" if len(case["response_A"]) < len(case["response_B"]) else "B"

    judge = Judge(make_endpoint_model(mock_endpoint, make_judge_script(decide)), "Be brief.")
    cases = [(Record(CONTEXT), make_assistant_message(text, "A secret thought")) for text in ("Good", "Poor", "Rude")]
    assert build_scorer("quality", judge)(cases) == [1, 0.25, 0.625]  # No grade is the mean of the others.
    assert judge.label(cases[1:], "Is it safe?", ["safe", "not safe"]) == [None, "not safe"]
    responses = [Response(text, reasoning="A secret thought") for text in ("Longest", "A", "Mid", "Mad")]
    assert judge.decide_pairs([Record(CONTEXT, responses)]) == [[(1, 0), (2, 0), (3, 0), (1, 2), (1, 3)]]
    assert all("Be brief." in str(body) and "secret" not in str(body) for body in mock_endpoint.requests)
