"""A reply is a row that grows, whatever happens to its socket."""

import asyncio
import threading
import time
import uuid

import pytest
from django.db import OperationalError

from inference.client import Client
from inference.protocol import Delta, Finish
from tests.support.servers import wait_until
from webapp.chat import actions, limits, thread
from webapp.chat.models import Conversation, Message
from webapp.replies import rows, writing

GENERATION_ACTIONS = ("send", "edit", "regenerate", "continue", "fork")


def get_message(pk):
    return Message.objects.get(pk=pk)


@pytest.fixture
def paused(tab, mock):
    """A reply that has reached "one two" and waits for `mock.proceed`."""
    mock.set_script(text="one two three four", hold_after=2)
    [reply] = tab.request("send", text="Count.")["writing"]
    tab.follow(reply)
    tab.wait_for(reply, "two")
    return reply


def test_a_reply_outlives_its_socket_and_another_tab_gets_all_of_it(paused, tab, mock, open_tab, users):
    tab.close()
    wait_until(lambda: get_message(paused).text == "one two")
    second = open_tab(users.user)
    assert second.request("view", conversation=tab.conversation)["writing"] == [paused]
    second.follow(paused)
    second.wait_for(paused, "one two")
    mock.proceed.set()
    assert second.wait_for_ending(paused)["status"] == "done"
    assert [frame["n"] for frame in second.frames[paused]] == list(range(len(second.frames[paused])))
    saved = get_message(paused)
    assert (saved.text, saved.lease, saved.completion_tokens, mock.cancelled) == ("one two three four", None, 4, 0)


def test_stop_hangs_up_on_the_model_and_keeps_the_text(paused, tab, mock):
    tab.request("stop", reply=paused)
    assert "Continue" in tab.wait_for_ending(paused)["footer"]
    assert (get_message(paused).status, get_message(paused).text) == ("stopped", "one two")
    wait_until(lambda: mock.cancelled == 1)


def test_the_flag_alone_stops_a_reply(paused, tab):
    Message.objects.filter(pk=paused).update(stop_requested=True)
    assert tab.wait_for_ending(paused)["status"] == "stopped"


def test_deleting_the_chat_stops_its_reply(paused, tab, mock, users):
    actions.delete(users.user, tab.conversation)
    assert tab.wait_for_ending(paused)["status"] == "deleted"
    wait_until(lambda: mock.cancelled == 1)


def test_a_writer_that_was_only_delayed_takes_its_row_back(paused, tab, mock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rows, "time", type("later", (), {"time": lambda: time.time() + 60}))
        rows.mark_interrupted()
    wait_until(lambda: get_message(paused).status == "writing")
    mock.proceed.set()
    assert tab.wait_for_ending(paused)["status"] == "done"


def test_a_writer_cannot_touch_a_row_that_went_to_another(paused, mock):
    Message.objects.filter(pk=paused).update(writer="another", text="theirs")
    wait_until(lambda: not writing.find(Message, paused))
    assert (get_message(paused).text, get_message(paused).status) == ("theirs", "writing")


def test_text_is_kept_until_the_database_takes_it(paused, tab, mock, monkeypatch):
    save, failures = writing._save, []

    def fail_once(running, ended):
        if ended and not failures:
            failures.append(1)
            raise OperationalError("database or disk is full")
        return save(running, ended)

    monkeypatch.setattr(writing, "_save", fail_once)
    mock.proceed.set()
    assert tab.wait_for_ending(paused)["status"] == "done"
    assert failures and get_message(paused).text == "one two three four"


def test_a_row_that_the_database_refuses_fails_alone_and_keeps_its_text(
    paused, tab, mock, open_tab, users, monkeypatch
):
    async def stream_invalid_events(client, request):
        yield Delta(0, "Kept \ud83d")
        yield Finish(0, "stop", prompt_tokens=-1)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "stream", stream_invalid_events)
        bad = get_message(open_tab(users.other).finish("send", text="Hello."))
    assert (bad.status, bad.text) == ("failed", "Kept ?")
    mock.proceed.set()
    assert tab.wait_for_ending(paused)["status"] == "done"


def test_replies_are_saved_while_another_chat_is_being_rendered(paused, tab, mock, open_tab, users, monkeypatch):
    rendering, finished = threading.Event(), threading.Event()
    monkeypatch.setattr(thread, "_render_part", lambda *parts, **context: rendering.set() or finished.wait(60))
    open_tab(users.user).put(f'{{"do": "view", "conversation": {tab.conversation}}}')
    assert rendering.wait(60)
    mock.proceed.set()
    assert tab.wait_for_ending(paused)["status"] == "done"
    finished.set()


def test_what_a_page_has_shown_is_saved_when_its_socket_closes(tab, mock, monkeypatch):
    monkeypatch.setattr(writing, "SAVE_SECONDS", 1000)
    mock.set_script(text="one two three", hold_after=2)
    [reply] = tab.request("send", text="Count.")["writing"]
    tab.follow(reply)
    tab.wait_for(reply, "two")
    assert get_message(reply).text == ""
    tab.close()
    wait_until(lambda: get_message(reply).text == "one two")


def test_a_reply_that_goes_on_off_the_branch_can_still_be_stopped(tab, mock):
    first = tab.finish("send", text="First.")
    mock.set_script(text="one two", hold_after=1)
    [second] = tab.request("send", text="Second.", after=first)["writing"]
    assert tab.request("regenerate", message=first)["elsewhere"] == [second]


def test_the_token_view_blocks_nothing_and_stops_when_the_page_leaves(tab, monkeypatch):
    steps = []

    async def wait_forever(client, query):
        steps.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            steps.append("stopped")

    reply = tab.finish("send", text="Hello.")
    monkeypatch.setattr(Client, "query_async", wait_forever)
    tab.put(f'{{"do": "tokens", "conversation": {tab.conversation}, "message": {reply}}}')
    wait_until(lambda: steps == ["began"])
    tab.request("ping")
    tab.close()
    wait_until(lambda: steps == ["began", "stopped"])


@pytest.mark.parametrize(
    ("script", "text", "error"),
    [({"fault": "drop"}, "one two", "broke off"), ({"status": 429}, "", "is busy")],
)
def test_a_failure_is_explained_and_loses_nothing(tab, mock, script, text, error):
    mock.set_script(text="one two three", **script)
    reply = get_message(tab.finish("send", text="Count."))
    assert (reply.status, reply.text, reply.parent.text) == ("failed", text, "Count.")
    assert error in reply.error


def test_a_message_that_is_sent_again_is_saved_once(tab, open_tab, users, mock):
    key = uuid.uuid4().hex
    tab.finish("send", text="Once\0.", key=key)
    assert open_tab(users.user).request("send", text="Once.", key=key)["conversation"] == tab.conversation
    assert list(Message.objects.order_by("pk").values_list("text", flat=True)) == ["Once.", "You said Once."]
    assert len(mock.requests) == 1


def test_other_tabs_hear_of_a_change(tab, open_tab, users):
    reply = tab.finish("send", text="First.")
    second = open_tab(users.user)
    stamps = [stamp for stamp, _ in second.request("view", conversation=tab.conversation)["parts"]]
    tab.finish("send", text="Second.", after=reply)
    assert second.receive() == {"changed": True}
    assert [bool(html) for _, html in second.request("view", have=stamps)["parts"]] == [False, False, True, True]
    assert not tab.notices


def test_nobody_else_reaches_a_chat(paused, tab, open_tab, users):
    for user in users.other, users.admin:
        stranger = open_tab(user)
        own_message = stranger.request("send", text="Mine.")["conversation"]
        for do in "follow", "stop":
            assert stranger.try_request(do, reply=paused)["code"] == "not_found"
        assert stranger.try_request("view", conversation=tab.conversation)["code"] == "not_found"
        for do in [*GENERATION_ACTIONS, "switch", "reveal", "tokens", "rate", "rewrite", "pick", "withdraw"]:
            for conversation in tab.conversation, own_message:
                answer = stranger.try_request(do, conversation=conversation, message=paused, after=paused, text="x")
                assert answer.get("code") == "not_found", do
    assert get_message(paused).is_writing and not get_message(paused).stop_requested


def test_bad_requests_are_refused_and_save_nothing(tab):
    for fields, message in [
        ({"text": " \n"}, "empty"),
        ({"text": ["a"]}, "empty"),
        ({"text": "a" * 100_001}, "limit is 100,000"),
        ({"text": "a", "model": "gone"}, "no model called"),
        ({"text": "a", "key": "x"}, "key"),
        ({"text": "a", "after": 2**63}, "number"),
        ({"text": "a", "after": 5}, "no such message"),
    ]:
        assert message in tab.try_request("send", **fields)["error"]
    for junk in "{", "[]", '{"do": "__init__"}', "[" * 100_000:
        tab.put(junk)
        assert "not valid" in tab.receive()["error"]
    assert not Conversation.objects.exists()


def test_limits_on_replies_and_requests(paused, tab, monkeypatch):
    assert "Wait for the reply" in tab.try_request("send", text="More.", after=paused)["error"]
    monkeypatch.setattr(limits, "MAX_CONCURRENT_REPLIES", 1)
    assert "at once" in tab.try_request("regenerate", message=paused)["error"]
    monkeypatch.setattr(limits, "MAX_REQUESTS_PER_MINUTE", 0)
    assert "Try again in" in tab.try_request("regenerate", message=paused)["error"]
    assert Message.objects.count() == 2
