"""Improve's demonstrations: the choice of prompts, the teacher's drafts and the inserted sentences."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from evaluation.rubrics.schema import Criterion
from inference.client import Client
from tests.support.mock_endpoint import MockEndpoint
from tests.support.rubrics import make_prompt
from tests.support.rules import ABOUT_CATS, SHORT, make_reward, write_teacher_reply
from training.improve.config import ImproveConfig
from training.records import Response
from webapp.tuning.improve.demonstrations import DemonstrationWriter
from webapp.tuning.improve.selection import select_clear_prompts
from webapp.tuning.improve.sentences import write_tailored_sentences
from webapp.tuning.improve.teacher import Teacher


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ({"regex": r"Any more\?$"}, "It naps. Any more?"),
        ({"regex": r"(?i)^\W*hello"}, "Hello. It naps."),
        ({"regex": r"(?i)the\ help\ team\W*$"}, "It naps. The help team."),
        ({"regex": r"\b(?:Regards|Cheers), Support$"}, "It naps. Cheers, Support"),
        ({"contains": "Terms apply"}, "It naps. Terms apply."),
    ],
)
def test_a_rules_own_text_is_inserted_if_the_teacher_writes_no_sentence_for_it(check, expected):
    with MockEndpoint() as mock:
        mock.set_script(text="It naps.")
        teacher = Teacher(Client([], ""), mock.to_spec())
        writer = DemonstrationWriter(make_reward({"name": "fixed", **check}), teacher, ImproveConfig())
        [record] = writer.write([make_prompt("dog")], lambda _: None)
    assert record.responses[0].text == expected


@pytest.mark.parametrize(
    ("team_reply", "expected"), [("", "Shall we weigh the {}?"), ("It digs. Any more?", "Any more?")]
)
def test_a_rule_on_every_reply_gets_a_sentence_for_each_prompt_unless_the_team_has_worded_one(team_reply, expected):
    def write_reply(body):
        system, request = body["messages"][0]["content"], body["messages"][-1]["content"]
        if "add to its answer" in system:
            return "Shall we weigh the {}?".format(request.split('"')[-2])
        return "It naps."

    animals = "hen", "pig", "cow"
    prompts = [replace(make_prompt("dog"), responses=[Response(team_reply)]), *map(make_prompt, animals)]
    with MockEndpoint() as mock:
        mock.set_script(text=write_reply)
        teacher = Teacher(Client([], ""), mock.to_spec())
        writer = DemonstrationWriter(make_reward({"name": "asks", "regex": r"\?$"}), teacher, ImproveConfig())
        records = writer.write(prompts, lambda _: None)
    assert [record.responses[0].text for record in records[1:]] == [f"It naps. {expected.format(a)}" for a in animals]


@pytest.mark.parametrize(
    ("sentence", "is_usable"),
    [
        ("Has the vet seen it?", True),
        ("Does it end with a question?", False),  # the rule's name
        ("Did you read the manual?", False),  # a few-shot example
        ("Should we feed my cat?", False),  # the user's own voice
        ("Does the cat sneeze at night?", False),  # the message again
    ],
)
def test_a_sentence_that_echoes_its_request_is_not_inserted(sentence, is_usable):
    criterion = Criterion(name="ends-with-question", regex=r"\?$")
    with MockEndpoint() as mock:
        mock.set_script(text=sentence)
        teacher = Teacher(Client([], ""), mock.to_spec())
        written = write_tailored_sentences(teacher, criterion, [make_prompt("Why does my cat sneeze at night?")])
    assert written == [[sentence] * is_usable]


@pytest.mark.parametrize(
    ("pattern", "sentence", "expected"),
    [
        ("^Good day", "Good day, my dear friend.", "Good day. It naps."),
        ("^Good", "Good to see you.", "Good to see you. It naps."),
        (r"Pet Shop\.?$", "Yes indeed, Pet Shop.", "It naps. Pet Shop."),
        (r"soon\.$", "See you soon.", "It naps. See you soon."),
        ("pet guide", "Read our pet guide.", "It naps. Read our pet guide."),
    ],
)
def test_a_phrase_is_inserted_in_a_draft_and_a_greeting_or_sign_off_gets_no_padding(pattern, sentence, expected):
    with MockEndpoint() as mock:
        mock.set_script(text=lambda body: sentence if "one short sentence" in str(body["messages"]) else "It naps.")
        teacher = Teacher(Client([], ""), mock.to_spec())
        writer = DemonstrationWriter(make_reward({"name": "greets", "regex": pattern}), teacher, ImproveConfig())
        [record] = writer.write([make_prompt("dog")], lambda _: None)
    assert record.responses[0].text == expected
    assert pattern not in str(mock.requests[-1]["messages"][0]["content"])


def test_a_draft_loses_the_sentence_in_which_it_discusses_a_pattern():
    with MockEndpoint() as mock:
        mock.set_script(text="I will match the regular expression. It naps.")
        tasks = [(make_prompt(text), [Criterion(name="asks", regex=r"\?$")], []) for text in ("dog", "Which regex?")]
        replies = Teacher(Client([], ""), mock.to_spec()).write_replies(tasks)
    assert [reply["content"] for reply in replies] == ["It naps.", "I will match the regular expression. It naps."]


def test_an_off_topic_draft_gets_a_second_attempt():
    replies = iter(["I cannot help.", "Barking stops."])
    with MockEndpoint() as mock:
        mock.set_script(text=lambda _: next(replies))
        writer = DemonstrationWriter(make_reward(SHORT), Teacher(Client([], ""), mock.to_spec()), ImproveConfig())
        [record] = writer.write([make_prompt("My dog is barking.")], lambda _: None)
    assert record.responses[0].text == "Barking stops."


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([0.1, 0.2, 0.3, 0.45, 0.55, 0.8, 0.9], [0.1, 0.2, 0.3, 0.8, 0.9]),
        ([0, 0, 1], [0, 0, 1]),
        ([0.1, 0.2, 0.51, 0.52, 0.53], [0.1, 0.2, 0.52, 0.53]),
    ],
)
def test_prompts_near_the_judges_threshold_are_left_out_but_never_all_of_one_side(probabilities, expected):
    scorer = SimpleNamespace(compute_condition_probabilities=lambda batch: [{"Cat?": value} for value in batch])
    assert select_clear_prompts(scorer, probabilities, 0.65, lambda _: None) == expected


def test_demonstrations_come_from_the_team_first_and_cover_a_rare_rule():
    prompts = [make_prompt(f"dog {number}") for number in range(9)] + [make_prompt("cat 1"), make_prompt("cat 2")]
    prompts[0] = replace(prompts[0], responses=[Response("It digs.")])
    with MockEndpoint() as mock:
        mock.set_script(text=write_teacher_reply)
        teacher = Teacher(Client([], ""), mock.to_spec())
        writer = DemonstrationWriter(make_reward(ABOUT_CATS, SHORT), teacher, ImproveConfig(demonstration_count=4))
        records = writer.write(prompts, lambda _: None)
    assert [(record.prompt, record.meta["source"], record.responses[0].text) for record in records] == [
        ("dog 0", "team", "It digs."),
        ("dog 1", "edit", "It naps."),
        ("cat 1", "edit", "See a vet. It naps."),
        ("cat 2", "edit", "See a vet. It naps."),
    ]
    assert teacher.token_count > 0


def test_a_draft_loses_the_sentence_in_which_it_invents_a_value_for_a_rule():
    criteria = list(make_reward({"name": "asks", "contains": "order number"}).scorer.rubric.criteria)
    with MockEndpoint() as mock:
        mock.set_script(text="Order number: 12345. It ships in 2030.")
        tasks = [(make_prompt(text), criteria, []) for text in ("Where is it?", "Where is 12345?")]
        replies = Teacher(Client([], ""), mock.to_spec()).write_replies(tasks)
    assert [reply["content"] for reply in replies] == ["It ships in 2030.", "Order number: 12345. It ships in 2030."]
