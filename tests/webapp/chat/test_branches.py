"""A conversation is a tree, and a model is given the branch on show."""

import pytest

from inference.messages import make_assistant_message
from tests.support.chat import create_chat
from webapp.chat.actions import derive_title
from webapp.chat.context import build_context
from webapp.chat.models import Conversation, Message
from webapp.chat.tree import MessageTree
from webapp.datasets.models import SharedExchange


def get_active_texts(tab):
    path = MessageTree(tab.conversation).get_path(Conversation.objects.get(pk=tab.conversation).leaf)
    return [Message.objects.get(pk=pk).text for pk in path]


def test_edit_regenerate_and_switch(tab, mock):
    first = tab.finish("send", text="a")
    second = tab.finish("send", text="b", after=first)
    question = Message.objects.get(pk=second).parent_id
    edited = tab.finish("edit", message=question, text="c")
    assert get_active_texts(tab) == ["a", "You said a", "c", "You said c"]
    assert [turn["content"] for turn in mock.requests[-1]["messages"]] == ["a", "You said a", "c"]

    other = tab.finish("regenerate", message=first, model="second")
    assert (mock.requests[-1]["model"], Message.objects.get(pk=other).model_name) == ("second", "second")
    assert get_active_texts(tab) == ["a", "You said a"]
    assert "2 / 2" in tab.request("view")["parts"][-1][1]

    assert tab.finish("switch", message=first) == edited
    assert tab.finish("switch", message=question) == second


def test_a_stale_tab_starts_a_branch(tab):
    first = tab.finish("send", text="a")
    tab.finish("send", text="b", after=first)
    tab.finish("send", text="c", after=first)
    assert get_active_texts(tab) == ["a", "You said a", "c", "You said c"]


def test_settings_reach_the_model_and_a_cut_off_reply_goes_on(tab, mock, users):
    settings = {"greedy": True, "temperature": 1.5, "top_k": 3, "top_p": 0.5, "seed": 0, "max_tokens": 2, "stop": ["!"]}
    tab.conversation = create_chat(users.user, system_prompt="Be brief.", settings=settings)[0].pk
    mock.set_script(text="one two three")
    reply = Message.objects.get(pk=tab.finish("send", text="Count."))
    expected = {"temperature": 0, "top_k": 3, "top_p": 0.5, "seed": 0, "max_tokens": 2, "stop": ["!"]}
    assert {name: mock.requests[-1][name] for name in expected} == expected
    assert mock.requests[-1]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert (reply.status, reply.text) == ("length", "one two")

    mock.set_script(text=" three")
    assert tab.finish("continue", message=reply.pk) == reply.pk
    assert mock.requests[-1]["continue_final_message"] and mock.requests[-1]["messages"][-1]["content"] == "one two"
    assert get_active_texts(tab) == ["Count.", "one two three"]

    tab.finish("fork", message=reply.pk, text="one and")
    assert get_active_texts(tab) == ["Count.", "one and three"]


def test_a_long_conversation_keeps_its_system_prompt_and_says_what_it_dropped(tab, mock, users):
    conversation, messages = create_chat(users.user, "a", "b", "c", "d", system_prompt="Be brief.")
    mock.set_script(max_messages=4)
    tab.finish("send", text="e", conversation=conversation.pk, after=messages[-1].pk)
    assert [turn["content"] for turn in mock.requests[-1]["messages"]] == ["Be brief.", "c", "d", "e"]
    assert "did not see the oldest 2 messages" in tab.request("view")["parts"][-1][1]


def test_a_thought_is_kept_apart_and_goes_on_or_is_switched_off(tab, mock):
    mock.set_script(text="Paris.", reasoning="France, so")
    reply = Message.objects.get(pk=tab.finish("send", text="Capital?"))
    assert (reply.text, reply.reasoning) == ("Paris.", "France, so")
    assert "<summary>Reasoning</summary><div><p>France, so</p></div></details><p>Paris." in str(tab.request("view"))
    assert not {"temperature", "chat_template_kwargs"} & mock.requests[-1].keys()

    Message.objects.filter(pk=reply.pk).update(text="", status="stopped")
    mock.set_script(text="Paris!", reasoning=" surely")
    tab.finish("continue", message=reply.pk)
    assert "France, so" in str(mock.requests[-1]["messages"][-1])
    assert Message.objects.get(pk=reply.pk).message == make_assistant_message("Paris!", "France, so surely")

    Conversation.objects.update(settings={"no_thinking": True})
    tab.finish("regenerate", message=reply.pk)
    assert mock.requests[-1]["chat_template_kwargs"] == {"enable_thinking": False}


def test_a_model_is_given_no_reasoning_and_no_question_that_failed(users):
    conversation, messages = create_chat(users.user, "a", "b", "c", "", "d")
    Message.objects.filter(role="assistant").update(reasoning="hm")
    assert [(turn["role"], turn["content"]) for turn in build_context(conversation, messages[-1].pk)] == [
        ("user", "a"),
        ("assistant", "b"),
        ("user", "d"),
    ]


def test_a_branch_is_shown_as_it_was_left(tab):
    first_reply = tab.finish("send", text="a")
    question = Message.objects.get(pk=first_reply).parent_id
    tab.finish("regenerate", message=first_reply)
    tab.request("switch", message=first_reply)
    tab.finish("edit", message=question, text="b")
    tab.request("switch", message=question)
    assert Conversation.objects.get().leaf == first_reply


@pytest.mark.parametrize("shared", ["", "liked"])
def test_a_reply_that_another_model_continued_names_both(tab, users, shared):
    conversation, [_, reply] = create_chat(users.user, "a", "Half", model_name="mock")
    Message.objects.filter(pk=reply.pk).update(status="stopped", shared=shared)
    continued = tab.finish("continue", conversation=conversation.pk, message=reply.pk, model="second")
    tab.request("rate", message=continued, liked=True)
    assert SharedExchange.objects.get().record.responses[0].model == "mock + second"
    assert Conversation.objects.get().model_name == "mock"
    assert "Token view" not in tab.wait_for_ending(continued)["footer"]  # An endpoint cannot score.


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("Why is the sky blue? I always wondered.", "Why is the sky blue?"),
        ("Hi. Can you help me?", "Hi. Can you help me?"),
        ("\n## Fix this:\n```py\nx\n```", "Fix this"),
        ("word " * 40, "word " * 10 + "word…"),
        ("字" * 100, "字" * 56),
        ("😀", "😀"),
        ("...", "..."),
    ],
)
def test_titles(text, title):
    assert derive_title(text) == title
