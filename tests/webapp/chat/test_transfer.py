import io
import json
import uuid
import zipfile
from contextlib import suppress
from unittest.mock import Mock

import pytest
from django.core.files.storage import default_storage
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import OperationalError
from django.utils.html import strip_tags
from hypothesis import given
from hypothesis import strategies as st

from inference.errors import Refused, Unavailable
from inference.messages import make_assistant_message
from tests.support.chat import create_chat
from webapp.accounts import personal
from webapp.chat import actions, feedback, limits, search
from webapp.chat.context import build_context
from webapp.chat.models import Conversation, Message
from webapp.chat.transfer import exporting, importing, sources, uploads
from webapp.chat.transfer.options import ChatImportJob
from webapp.datasets.models import SharedExchange
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.storage import files


def make_node(parent, role=None, *parts, **more):
    message = role and {"author": {"role": role}, "content": {"content_type": "text", "parts": list(parts)}, **more}
    return {"parent": parent, "message": message}


CHATGPT = {
    "title": "Tides",
    "create_time": 1700000000.5,
    "current_node": "note",
    "mapping": {
        "old": make_node("tool", "assistant", "The wind.", create_time=1700000001),
        "new": make_node("ask", "assistant", "The moon.\ue200cite\ue202turn0\ue201", metadata={"model_slug": "gpt-4o"}),
        "root": make_node(None),
        "system": make_node("root", "system", ""),
        "context": make_node("system", "user", "About me", metadata={"is_visually_hidden_from_conversation": True}),
        "ask": make_node(
            "context", "user", {"content_type": "image_asset_pointer"}, "Why tides? \ud83d\0", metadata=None
        ),
        "call": make_node("ask", "assistant", "search('tides')", recipient="browser"),
        "tool": make_node("call", "tool", "Results"),
        "note": make_node("new", "tool", "Saved"),
    },
}
HISTORY = {
    "currentId": "b",
    "messages": {
        "c": {"parentId": "a", "role": "assistant", "content": "Another.", "timestamp": 1700000009},
        "a": {"parentId": None, "role": "user", "content": "Why tides?"},
        "b": {
            "parentId": "a",
            "role": "assistant",
            "model": "llama3",
            "content": "",
            "output": [
                {"type": "reasoning", "content": [{"type": "output_text", "text": "Hm."}]},
                {"type": "message", "content": [{"type": "output_text", "text": "The moon."}]},
            ],
        },
    },
}
OPEN_WEBUI = {"title": "Tides", "timestamp": 1700000000000, "params": {"system": "Be brief."}, "history": HISTORY}


def make_zip(**members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in members.items():
            archive.writestr(name, json.dumps(value))
    return packed.getvalue()


def get_active_texts(conversation):
    return [turn["content"] for turn in build_context(conversation, conversation.leaf)]


@pytest.fixture
def upload(users, signed_in, run_jobs):
    """Imports a file or a JSON value, and gives the page that reports on it."""

    def send(content, user=users.user):
        browser, content = signed_in(user), content if isinstance(content, bytes) else json.dumps(content).encode()
        response = browser.post("/chat/transfer/", {"file": SimpleUploadedFile("my secret.json", content)})
        for job in run_jobs():
            assert "secret" not in f"{job.title} {job.params}"
            assert not files.get_local_path(job.params["file"]).exists()
        page = browser.get(response.url) if response.status_code == 302 else response
        return " ".join(strip_tags(page.text.partition("<main")[2]).split())

    return send


def test_chatgpt(upload, users):
    export = {
        "x/conversations-000.json": [CHATGPT],
        "x/conversations-001.json": [CHATGPT | {"title": None, "create_time": 5}, {}],
    }
    page = upload(make_zip(**export, **{"x/shared_conversations.json": [1], "x/user.json": {}}))
    assert "Imported 2 chats. 1 was skipped." in page and "Chat 3 was skipped: it is not a chat from" in page
    conversation = Conversation.objects.get(title="Tides")
    assert get_active_texts(conversation) == ["[attachment]\n\nWhy tides? ?", "The moon."]
    question, *replies = conversation.messages.order_by("pk")
    assert {(r.text, r.model_name, r.parent) for r in replies} == {
        ("The moon.", "gpt-4o", question),
        ("The wind.", "", question),
    }
    assert conversation.updated.timestamp() == 1700000000.5
    assert search.search_conversations(users.user, "wind")[1] == 2
    assert "Imported 0 chats. 1 was here already." in upload([CHATGPT])


@pytest.mark.parametrize("export", [[{"chat": OPEN_WEBUI}], [OPEN_WEBUI], OPEN_WEBUI])
def test_open_webui(upload, export):
    upload(export)
    conversation = Conversation.objects.get(title="Tides", created__year=2023)
    assert get_active_texts(conversation) == ["Be brief.", "Why tides?", "The moon."]
    assert Message.objects.get(model_name="llama3").message == make_assistant_message("The moon.", "Hm.")
    assert Message.objects.count() == 3


def test_open_webui_with_only_a_list_and_folded_reasoning():
    folded = '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> a &lt; b\n</details>\nSo.'
    chat = sources.read({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": folded}]})
    assert [(n.parent, n.reasoning, n.text) for n in chat.nodes.values()] == [(None, "", "Q"), ("0", "a < b", "So.")]


def test_our_export_comes_back_whole(upload, users, signed_in):
    settings = {"temperature": 0, "greedy": True, "stop": ["\n"]}
    chat, [question, reply] = create_chat(users.user, "é?", "A", title="a/b", system_prompt="S", settings=settings)
    chat.messages.create(owner=users.user, role="assistant", parent=question, text="Cut", status="length")
    browser = signed_in(users.user)
    assert browser.get(f"/chat/{chat.pk}/export.md").getvalue().decode() == (
        "# a/b\n\n## System prompt\n\nS\n\n## You\n\né?\n\n## mock\n\nA\n"
    )
    personal.export(users.user, archive := io.BytesIO())
    upload(browser.get("/chat/export.json").getvalue(), users.other)
    upload(archive.getvalue(), users.admin)
    for user in users.other, users.admin:
        copy = Conversation.objects.get(owner=user)
        assert (copy.title, copy.settings, copy.created, get_active_texts(copy)) == (
            "a/b",
            settings,
            chat.created,
            get_active_texts(chat),
        )
        assert list(copy.messages.order_by("pk").values_list("text", "status", "parent__text")) == [
            ("é?", "done", None),
            ("A", "done", "é?"),
            ("Cut", "length", "é?"),
        ]

    feedback.rate_reply(chat, reply.pk, liked=True)
    personal.erase(users.user)
    assert not Message.objects.filter(owner=users.user).exists() and not SharedExchange.objects.exists()
    assert Conversation.objects.count() == 2


def test_export_and_import_are_a_round_trip(upload, users, signed_in):
    def export_chats(user):
        chats = list(exporting.as_values(Conversation.objects.filter(owner=user)))
        for chat in chats:
            names = {message["id"]: number for number, message in enumerate(chat["messages"])}
            chat["current"] = names.get(chat["current"])
            for message in chat["messages"]:
                message["draft_group"] = "draft_group" in message
            chat["messages"] = [m | {key: names.get(m[key]) for key in ("id", "parent")} for m in chat["messages"]]
        return chats

    settings = {"no_thinking": True, "reward_model": "judge", "best_of": 3}
    chat, [question, reply] = create_chat(users.user, "Q", "A", title="T", model_name="second", settings=settings)
    call = {"type": "function", "function": {"name": "f", "arguments": {"path": "C:\\u0000"}}}
    more = {"owner": users.user, "role": "assistant", "parent": question}
    chat.messages.create(status="failed", error="The server is busy.", **more)
    chat.messages.create(text="<think>a tag</think>", reasoning="Hm.", tool_calls=[call], score=0.5, **more)
    question.attachments.create(owner=users.user, name="a.md", passages=[{"heading": "A", "text": "Attached."}])
    chat.messages.create(owner=users.user, role="tool", text="Done.", parent=chat.messages.latest("pk"))
    source = {"text": "Read.", "source": "a.md", "url": "/collections/1/document/?path=a.md"}
    chat.messages.create(text="Mine.", request=uuid.uuid4(), passages=[source], **more)
    for number in 1, 2:
        chat.messages.create(model_name="mock", request=uuid.UUID(int=1), number=number, comparing=True, **more)
    create_chat(users.user, system_prompt="Only this.", pinned=True)
    file = signed_in(users.user).get("/chat/export.json").getvalue()
    assert "Imported 2 chats." in upload(file, users.other)
    assert export_chats(users.other) == export_chats(users.user)
    assert Message.objects.filter(owner=users.other, comparing=True).first().get_drafts().count() == 2
    assert "is damaged" in upload(file.replace(b"/collections/1/document/", b"javascript:"), users.admin)

    chat.messages.filter(pk=reply.pk).update(text="A, continued")
    actions.rename(chat, "Renamed")
    assert "Imported 0 chats. 2 were here already." in upload(file)
    assert "Imported 1 chat. 1 was here already." in upload(file.replace(b'"Q"', b'"Another"'))


def test_a_markdown_export_closes_the_code_block_of_a_stopped_reply(users):
    conversation, _ = create_chat(users.user, "Q", "````python\nprint(", "Next", "```\nclosed\n```")
    text = "".join(exporting.as_markdown(conversation))
    assert "print(\n````\n\n## You" in text and text.endswith("closed\n```\n")


def test_an_outage_of_storage_keeps_the_upload(users, monkeypatch):
    job = uploads.submit(users.user, SimpleUploadedFile("chats.json", b"[]"))
    monkeypatch.setattr(files, "get_local_path", Mock(side_effect=Unavailable("S3 dropped the connection.")))
    with pytest.raises(Unavailable):
        importing.run(Run(job))
    assert default_storage.exists(job.get_options(ChatImportJob).file)


def test_a_thought_in_an_export_of_version_1_is_taken_apart():
    message = {"id": 1, "role": "assistant", "content": "<think>Hm.</think>Yes."}
    [node] = sources.read({"format": "whetstone-chat", "version": 1, "messages": [message]}).nodes.values()
    assert (node.reasoning, node.text) == ("Hm.", "Yes.")


def test_an_import_goes_on_after_its_last_saved_batch(users, signed_in, monkeypatch):
    content = json.dumps([{}, *(CHATGPT | {"create_time": second} for second in range(1, 6))]).encode()
    signed_in(users.user).post("/chat/transfer/", {"file": SimpleUploadedFile("a.json", content)})
    add, added = importing._save_batch, []

    def fail_once(*arguments):
        added.append(arguments[1].created.second)
        if added[-2:] == [3, 3] and added.count(3) == 2:
            raise OperationalError("database is locked")
        return add(*arguments)

    monkeypatch.setattr(importing, "BATCH_CHARACTERS", 1)
    monkeypatch.setattr(importing, "_save_batch", fail_once)
    Job.objects.update(status="running")
    with pytest.raises(OperationalError):
        importing.run(Run(Job.objects.get()))
    result = importing.run(Run(Job.objects.get()))
    assert (result["added"], result["known"], result["skipped"]) == (5, 0, 1)
    assert added.count(3) == added.count(1) + 1 == Message.objects.count() / 5 + 1  # a transaction for each message
    first, *others = (
        (
            build_context(chat, chat.leaf),
            [(item.text, item.parent and item.parent.text) for item in chat.messages.order_by("pk")],
        )
        for chat in Conversation.objects.all()
    )
    assert others == [first] * 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"[]", "holds no chats"),
        (b"a,b\n1,2\n", "holds no chats"),
        (b"\xff\xfe[\0", "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (make_zip(**{"notes.json": []}), "has no conversations.json"),
        ([{"mapping": {"a": make_node("b", "user", "x"), "b": make_node("a", "user", "y")}}], "their own ancestors"),
        ([{"format": "whetstone-chat", "version": 3}], "newer Whetstone"),
        ([{"messages": [{"role": "user", "content": "a" * 2_000_001}]}], "more than 2,000,000 characters"),
    ],
    ids=range(9),
)
def test_a_bad_file_gets_its_reason(upload, content, message):
    assert message in upload(content)
    assert not Conversation.objects.exists()


def test_a_file_that_breaks_off_says_what_came_in(upload):
    assert "Chats imported before that: 1." in upload(json.dumps([CHATGPT, OPEN_WEBUI]).encode()[:-40])


def test_size_is_limited_packed_or_not(upload, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMPORT_BYTES", 2**20)
    large = [" " * 2**21]
    assert "the limit is 1 MB" in upload(large)
    assert "the limit is 1 MB" in upload(make_zip(**{"conversations.json": large}))


NAMES = ["chat", "mapping", "history", "messages", "message", "parent", "parentId", "content", "parts", "role", "a"]
LEAVES = st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["user", "a", "0001-01-01"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(NAMES), inner))


@given(VALUES, st.data())
def test_any_value_anywhere_is_read_or_refused(value, data):
    def mutate(part):
        if not isinstance(part, dict) or not part or data.draw(st.integers(0, 5)) == 5:
            return value
        name = data.draw(st.sampled_from(sorted(part)))
        return part | {name: mutate(part[name])}

    for export in CHATGPT, OPEN_WEBUI:
        with suppress(Refused):
            seen = {None}
            for name, message in sources.read(mutate(export)).nodes.items():
                assert message.parent in seen and message.is_visible
                seen.add(name)
