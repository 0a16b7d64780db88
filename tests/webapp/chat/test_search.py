import re

import pytest
from django.db import connection

from tests.support.chat import create_chat
from webapp.accounts import personal
from webapp.chat import actions, search
from webapp.chat.models import Message
from webapp.replies.rows import make_lease_fields
from webapp.storage.search_terms import Normalized, normalize_text


def search_titles(user, query):
    return [result.conversation.title for result in search.search_conversations(user, query)[0]]


@pytest.fixture
def chats(users):
    create_chat(users.other, "Whetstones sharpen knives.", title="Theirs")
    return [
        create_chat(users.user, "How do I sharpen a KNIFE?", "Use np.array or my_tool, Éclair.", title="Kitchen"),
        create_chat(users.user, "我想学习中文语法", "Привет, мир <b>42</b>", title="Sharp words"),
    ]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("knife", ["Kitchen"]),
        ("knife sharpen", ["Kitchen"]),
        ("sharp", ["Sharp words", "Kitchen"]),
        ("kitch", ["Kitchen"]),
        ("array", ["Kitchen"]),
        ("np.array", ["Kitchen"]),
        ("my_tool", ["Kitchen"]),
        ("éclair", ["Kitchen"]),
        ("eclair", ["Kitchen"]),
        ("knífe", ["Kitchen"]),
        ("knife array kitchen", ["Kitchen"]),
        ("中文 привет", ["Sharp words"]),
        ("knife привет", []),
        ("привет 42", ["Sharp words"]),
        ("中文", ["Sharp words"]),
        ("whetstones", []),
        ("knife OR fork", []),
        ('"knife* -(:&|!\0\\', ["Kitchen"]),
        ("%", []),
        ("x" * 5000, []),
    ],
)
def test_finds_only_ones_own(chats, users, query, expected):
    assert search_titles(users.user, query) == expected


def test_the_owner_is_not_a_word(chats, users):
    assert (
        search_titles(users.user, str(users.user.pk + 1000))
        == search_titles(users.user, f"owner:{users.other.pk}")
        == []
    )


def test_the_index_follows_every_change(chats, users):
    conversation, [_, reply] = chats[0]
    row = Message.objects.filter(pk=reply.pk)
    row.update(**make_lease_fields())
    row.update(text="A strop helps.")
    assert search_titles(users.user, "strop") == search_titles(users.user, "array") == []
    row.update(lease=None, text="A leather strop helps.")
    assert search.search_conversations(users.user, "stro")[0][0].excerpt == ("A leather ", "stro", "p helps.")

    actions.rename(conversation, "Blades")
    assert (search_titles(users.user, "kitchen"), search_titles(users.user, "blades")) == ([], ["Blades"])
    actions.delete(users.user, conversation.pk)
    assert (
        search.search_conversations(users.user, "strop") == search.search_conversations(users.user, "blades") == ([], 0)
    )


def test_a_result_on_another_branch_is_brought_on_show(tab, chats, users, signed_in):
    conversation, [question, hidden] = chats[0]
    page_text = conversation.messages.create(owner=users.user, role="assistant", parent=question, text="Buy a new one.")
    actions.update_conversation(conversation, leaf=page_text.pk)
    result = signed_in(users.user).get("/chat/list/?q=eclair").text
    assert f"/chat/{conversation.pk}/#m{hidden.pk}" in result and "<mark>Éclair</mark>" in result
    assert "np.array" in str(tab.request("reveal", conversation=conversation.pk, message=hidden.pk))


def test_results_are_counted_and_paged(users, signed_in):
    conversations = [create_chat(users.user, "word")[0].pk for _ in range(45)]
    first, second = (signed_in(users.user).get(f"/chat/list/?q=word&start={start}").text for start in (0, 40))
    assert "45 chats" in first and "start=40" in first and "Show more" not in second
    assert list(map(int, re.findall(r'data-id="(\d+)"', first + second))) == conversations[::-1]


@pytest.mark.django_db(transaction=True)
def test_a_deleted_accounts_words_leave_the_index(chats, users):
    def is_stored(name):
        with connection.cursor() as cursor:
            if connection.vendor == "postgresql":  # A rebuilt index has a new file.
                cursor.execute("SELECT pg_relation_filenode(%s)", [name])
                return cursor.fetchone()[0]
            cursor.execute(f"SELECT block FROM {name}_data")
            return b"itchen" in (blocks := b"".join(block for (block,) in cursor.fetchall())) or b"clair" in blocks

    names = "chat_conversation_words", "chat_message_words"
    before = list(map(is_stored, names))
    personal.erase(users.user)
    assert all(old and old != is_stored(name) for old, name in zip(before, names, strict=True))
    assert search_titles(users.other, "knives") == ["Theirs"]


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("서울", "서울에서"),
        ("ελλαδα", "Ελλάδα"),
        ("lodz", "Łódź"),
        ("strasse", "Straße"),
        ("Straße", "STRASSE"),
        ("елка", "Ёлка"),
    ],
)
def test_search_matches_other_spellings(users, query, text):
    create_chat(users.user, f"Große Grüße, {text} again")
    [result], _ = search.search_conversations(users.user, query)
    assert result.excerpt[1] == text.removesuffix("에서")
    assert (
        Message.objects.alias(normalized=Normalized("text")).filter(normalized__contains=normalize_text(query)).exists()
    )
    Message.objects.update(text="Gone")
    assert search.search_conversations(users.user, query) == ([], 0)
