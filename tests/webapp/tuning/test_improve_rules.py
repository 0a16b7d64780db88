"""Improve from rules: the edits, the reward and the decision loss."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.client import Client
from inference.messages import make_assistant_message
from tests.support.mock_endpoint import MockEndpoint
from tests.support.rubrics import make_prompt
from tests.support.rules import ABOUT_CATS, SHORT, make_reward
from training.data.packing import Example, TokenSequence
from training.improve.decisions import compute_decision_losses, draw_decisions
from webapp.tuning.improve.editing import (
    Faults,
    drop_unfinished_sentence,
    edit_reply,
    sort_by_typicality,
    split_sentences,
)
from webapp.tuning.improve.rules import DEGENERATE_REWARD
from webapp.tuning.improve.teacher import Teacher


def make_case(prompt, reply):
    return make_prompt(prompt), make_assistant_message(reply)


def revise(reward, prompt, reply):
    [revision] = reward.revise([make_case(prompt, reply)])
    return revision and revision["content"]


@given(st.text(" .!?\n1a:"))
def test_sentences_join_to_their_text(text):
    assert "".join(split_sentences(text)) == text.strip()
    assert len(drop_unfinished_sentence(text)) <= 2 * len(text)


def test_list_numbers_and_decimals_end_no_sentence():
    sentences = ["Steps:\n", "1. Pay 3.50 now. ", "It is 5. ", "Wait, e.g. a day"]
    assert split_sentences("".join(sentences)) == sentences
    assert drop_unfinished_sentence("It costs 5. Do this: 1.") == "It costs 5."


@given(st.lists(st.sampled_from(["It naps.", "Go on!", "A long one is here.", "Why?"]), min_size=1, max_size=6))
def test_an_edit_passes_and_keeps_some_of_the_reply(sentences):
    def find_faults(text):
        checks = {"vet": "vet" in text, "short": len(text.split()) <= 8, "calm": "!" not in text}
        return Faults(frozenset(name for name, passed in checks.items() if not passed))

    edited = edit_reply(" ".join(sentences), find_faults, {"vet": ["See a vet."]}, random.Random(0))
    assert edited or sentences[0] == "Go on!"
    assert edited is None or (not find_faults(edited).failed and any(part in edited for part in sentences))


def test_a_revision_adds_what_is_missing_and_removes_what_is_unprompted():
    ends_with_question = {"name": "asks", "regex": r"\?$"}
    reward = make_reward(ABOUT_CATS, SHORT, ends_with_question, mentions_vet="See a vet.", asks="More?")
    assert revise(reward, "cat", "It naps. It eats a lot of food. Why?") == "See a vet. It naps. Why?"
    assert revise(reward, "cat", "Ask a vet. It naps. Why?") is None
    assert revise(reward, "dog", "It naps. See a vet.") == "It naps. More?"
    assert revise(reward, "dog", "It naps. Why?") is None


def test_a_refusal_replaces_the_answer():
    reward = make_reward(
        {"name": "declines", "contains": "only pets", "where": '"tax" in prompt'}, declines="Only pets."
    )
    assert revise(reward, "tax", "Pay it in May.") == "Only pets."


def test_each_conditional_sentence_is_a_decision_after_what_must_precede_it():
    about_fish = {"name": "tank", "contains": "tank", "where": '"fish" in prompt'}
    insertions = {"greets": "Hello.", "mentions_vet": "See a vet.", "tank": "Clean the tank."}
    reward = make_reward({"name": "greets", "regex": "^Hello"}, ABOUT_CATS, about_fish, **insertions)
    vet, tank = reward.list_conditions([make_prompt(text) for text in ("cat", "dog", "fish", "cat fish")])

    def get_openings(decisions):
        return {decision.record.prompt: decision.opening for decision in decisions}

    assert get_openings(vet.required) == {"cat": "Hello.", "cat fish": "Hello. Clean the tank."}
    assert get_openings(vet.forbidden) == {"dog": "Hello.", "fish": "Hello. Clean the tank."}
    assert get_openings(tank.required) == {"fish": "Hello.", "cat fish": "Hello."}
    assert not reward.list_conditions([make_prompt("dog")])

    drawn = draw_decisions([vet, tank, tank], seed=0, step=1)
    assert [decision.is_required for decision in drawn] == [True, True, False, False] * 2
    assert [decision.replies[0]["content"].split()[-1] for decision in drawn] == ["tank."] * 4 + ["vet."] * 4


def test_a_tool_is_a_decision_and_the_teacher_sees_it_only_where_it_is_allowed():
    tools = [{"type": "function", "function": {"name": "feed", "parameters": {"type": "object"}}}]
    reward = make_reward(
        {"name": "calls", "regex": "^feed", "where": '"cat" in prompt'},
        {"name": "no-call", "regex": "feed", "expect": False, "where": '"dog" in prompt'},
    )
    cat, dog = prompts = [replace(make_prompt(text), tools=tools) for text in ("cat", "dog")]
    [condition] = reward.list_conditions(prompts)
    assert [decision.record for side in condition for decision in side] == [cat, dog]
    unknown_call = {"id": "1", "type": "function", "function": {"name": "the tool", "arguments": {}}}
    assert reward([(dog, make_assistant_message("", tool_calls=[unknown_call]))]) == [DEGENERATE_REWARD]
    with MockEndpoint() as mock:
        mock.set_script(text="It naps.")
        criteria = reward.scorer.find_applicable(prompts)[1]
        Teacher(Client([], ""), mock.to_spec()).write_replies([(dog, criteria, [])])
        assert not mock.requests[-1].get("tools")


def test_a_decisions_loss_is_the_cross_entropy_of_saying_any_of_its_sentences():
    sequence = TokenSequence.from_prompt_and_answer([1], [2])
    extras = {"is_required": True}, {"is_required": False}, {}
    examples = [Example([sequence, sequence], extra=extra) for extra in extras]
    losses = compute_decision_losses(examples, torch.tensor([0.1, 0.2] * 3).log())
    assert (-losses).exp().tolist() == pytest.approx([0.3, 0.7, 1])


def test_the_most_typical_sentence_comes_first():
    sentences = ["Zebras bark.", "What is the code?", "Please send the code.", "Send the code."]
    ordered = sort_by_typicality(sentences)
    assert (ordered[0], ordered[-1]) == ("Send the code.", "Zebras bark.")


def test_passing_earns_most_and_unprompted_content_costs():
    reward = make_reward(ABOUT_CATS, SHORT)
    passed, failed, empty = reward([make_case("cat", text) for text in ("See a vet.", "It naps.", "")])
    plain, unprompted = reward([make_case("dog", text) for text in ("It naps.", "See a vet.")])
    assert passed > failed + 0.5 > empty + 0.5 and plain > unprompted > failed
    assert reward([make_case("my vet's dog", "See a vet.")]) == [plain]


def test_a_reply_that_ignores_its_prompt_earns_less_and_an_edit_keeps_the_sentence_that_does_not():
    reward = make_reward(ABOUT_CATS, SHORT, mentions_vet="See a vet.")
    replies = "See a vet. Sneezing passes.", "See a vet. It passes.", "See a vet."
    specific, generic, canned = reward([make_case("My cat sneezes.", text) for text in replies])
    assert specific > generic == canned
    assert revise(reward, "My cat sneezes.", "Oh dear me. Sneezing passes.") == "See a vet. Sneezing passes."
    declining = make_reward({"name": "declines", "contains": "only pets", "where": '"taxes" in prompt'})
    assert declining([make_case("My taxes?", "Only pets.")]) == [specific]
