"""Drafting criteria, fitting their weights, and agreement with people."""

from dataclasses import replace

import pytest

from evaluation.judge import Judge
from evaluation.rubrics.agreement import measure_agreement
from evaluation.rubrics.fitting import fit_rubric
from evaluation.rubrics.schema import parse_rubric
from evaluation.rubrics.scoring import RubricScorer
from inference.errors import Refused
from tests.support.benchmarks import make_endpoint_model
from tests.support.rubrics import make_prompt, make_question_script, make_rankings
from training.records import Record, Response

GUIDELINES = """# House rules
- Never promise a refund. Keep replies under 40 words.
- If the message is about an order, mention "order number".
- Do not say "unfortunately".
- Be warm.
"""
DRAFTS = {
    "promise a refund": "When: always\nQuestion: Does the reply promise a refund?\nGood answer: No",
    "about an order": "When: Is the message about an order?\nQuestion: Does it mention one?\nGood answer: Yes",
    "is angry": "When: Is the message from a customer?\nQuestion: Does the reply apologize?\nGood answer: Yes",
    "nothing to do": "When: Is the message about banks?\nQuestion: Does the reply decline?\nGood answer: Yes",
    "so rude": "When: always\nQuestion: Is the reply rude?\nGood answer: Yes",
    "sounds curt": "When: always\nQuestion: Is the reply curt?\nGood answer: No",
}


def decide(question, material):
    if not material:
        return next((draft for key, draft in DRAFTS.items() if key in question), "I would rather not.")
    return "curt" in question and "zzz" in material["Reply"]


@pytest.fixture
def judge(mock_endpoint):
    return Judge(make_endpoint_model(mock_endpoint, make_question_script(decide)))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("For late parcels, offer a voucher.", "Does the message belong to these: late parcels?"),
        ("Decline requests that concern tax.", "Does the message belong to these: requests that concern tax?"),
        ("If a customer is angry, apologize.", "Is this true of the message: a customer is angry?"),
        (
            "Decline if it has nothing to do with banks.",
            "Is this true of the message: it has nothing to do with banks?",
        ),
        ("Do not ask questions about age.", None),
        ("For example, greet people.", None),
    ],
)
def test_a_stated_scope_is_a_condition_even_if_the_judge_loses_it(judge, rule, expected):
    [criterion] = fit_rubric([], guidelines=rule, judge=judge).rubric.criteria
    assert criterion.when == expected


def test_a_complaint_is_never_rewarded_and_alone_fails_no_case(judge):
    records = [Record([{"role": "user", "content": "Hi"}], meta={"comment": "so rude"})]
    [criterion] = fit_rubric(records, judge=judge).rubric.criteria
    assert criterion.question == 'Is this true of the reply: "so rude"?'
    assert not criterion.expect and not criterion.can_fail_case


def test_guidelines_alone_become_checks_and_questions(judge):
    result = fit_rubric([], guidelines=GUIDELINES, judge=judge)
    criteria = [criterion.to_data() for criterion in result.rubric.criteria]
    assert [{key: data[key] for key in data.keys() - {"name", "rule"}} for data in criteria] == [
        {"question": "Does the reply promise a refund?", "expect": False},
        {"max_words": 39},
        {"when": "Is the message about an order?", "contains": "order number"},
        {"not_contains": "unfortunately"},
        {"question": 'Does the reply follow this rule: "Be warm."?'},
    ]
    assert result.agreement is None
    assert fit_rubric([], guidelines=GUIDELINES, judge=judge, base=result.rubric).rubric == result.rubric


def test_without_a_judge_the_rules_that_need_one_are_reported():
    result = fit_rubric([], guidelines=GUIDELINES)
    assert [criterion.kind for criterion in result.rubric.criteria] == ["max_words", "not_contains"]
    assert len(result.notes) == 3
    with pytest.raises(Refused, match="at least 5 prompts"):
        fit_rubric(make_rankings(3, str))


@pytest.mark.parametrize(
    ("decorate_winner", "decorate_loser", "name"),
    [
        (lambda text: text[:20], lambda text: f"{text} {text[::-1]}", "length"),
        (str, lambda text: text.replace(" ", "! ", 1), "exclamations"),
        (lambda text: text.replace(" ", " gladly ", 1), lambda text: text.replace(" ", " madly ", 1), "gladly"),
    ],
)
def test_style_alone_learns_a_preference_that_length_misses(decorate_winner, decorate_loser, name):
    result = fit_rubric(make_rankings(40, decorate_winner, decorate_loser))
    assert result.has_signal and any(name in criterion.name for criterion in result.rubric.criteria)
    unseen = measure_agreement(RubricScorer(result.rubric), make_rankings(100, decorate_winner, decorate_loser, seed=1))
    assert unseen.accuracy > 0.9 and unseen.length_baseline < 0.7


def test_random_rankings_show_no_signal():
    result = fit_rubric(make_rankings(40, str))
    assert not result.has_signal and "better than chance" in result.notes[-1]
    assert not any(criterion.regex for criterion in result.rubric.criteria)


def test_a_comment_becomes_a_criterion_and_a_contradicted_rule_is_kept_with_a_warning(judge):
    rankings = make_rankings(12, str, lambda text: f"{text} zzz")
    rankings[0] = replace(rankings[0], meta={"rankings": [{"comment": "sounds curt"}]})
    result = fit_rubric(rankings, judge=judge)
    (curt,) = (criterion for criterion in result.rubric.criteria if criterion.question)
    assert (curt.question, curt.expect, curt.weight > 0) == ("Is the reply curt?", False, True)
    result = fit_rubric(rankings, base=parse_rubric("criteria: [{name: sleepy, contains: zzz}]"))
    assert (result.rubric.criteria[0].name, result.rubric.criteria[0].weight) == ("sleepy", 0.05)
    assert "go against sleepy" in result.notes[0]


def test_agreement_worked_out_by_hand():
    pairs = [("yes", "no way"), ("yes indeed", "no"), ("no", "yes"), ("maybe", "no")]
    records = [replace(make_prompt(first), responses=[Response(first), Response(second, 1)]) for first, second in pairs]
    scorer = RubricScorer(parse_rubric("criteria: [{name: agrees, contains: yes}]"))
    agreement = measure_agreement(scorer, [*records, make_prompt("Unranked")])
    assert (agreement.accuracy, agreement.length_baseline, agreement.pair_count) == (2.5 / 4, 0.5, 4)
    assert (agreement.criteria[0].accuracy, agreement.criteria[0].pair_count) == (pytest.approx(2 / 3), 3)
    assert agreement.interval[0] < 0.5 < 0.8 < agreement.interval[1]
