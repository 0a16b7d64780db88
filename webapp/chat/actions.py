"""Finding and changing a user's conversations. Another user's conversation is reported as not found."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.db.models.functions import Coalesce
from django.utils import timezone

from inference.errors import NotFound
from webapp.accounts.models import User
from webapp.chat import limits
from webapp.chat.models import Conversation, Message
from webapp.chat.tree import MessageTree
from webapp.datasets import sharing

CHAT_NOT_FOUND_MESSAGE = "There is no such chat. It may have been deleted."


def find_conversation(user: User, pk: int) -> Conversation:
    if conversation := Conversation.objects.filter(owner=user, pk=pk).first():
        conversation.owner = user  # so that reading it takes no query
        return conversation
    raise NotFound(CHAT_NOT_FOUND_MESSAGE)


@contextmanager
def lock_conversation(user: User, pk: int) -> Iterator[Conversation]:
    """Open a transaction that holds the conversation's row lock. On SQLite, every write transaction is exclusive."""
    with transaction.atomic():
        conversation = Conversation.objects.select_for_update().filter(owner=user, pk=pk).first()
        if conversation is None:
            raise NotFound(CHAT_NOT_FOUND_MESSAGE)
        conversation.owner = user
        yield conversation


def get_message(conversation: Conversation, pk: int, role: str = "") -> Message:
    message = conversation.messages.filter(pk=pk).first()
    if message is None or role not in ("", message.role):
        raise NotFound("There is no such message in this chat.")
    return message


def update_conversation(conversation: Conversation, **fields: Any) -> None:
    Conversation.objects.filter(pk=conversation.pk).update(**fields)
    vars(conversation).update(fields)


def rename(conversation: Conversation, title: str) -> None:
    update_conversation(
        conversation, title=" ".join(limits.validate_text(title, "title").split())[: limits.MAX_TITLE_CHARACTERS]
    )


def derive_title(text: str) -> str:
    """Return a title made of the first words of text. A model-written title would delay the first reply."""
    lines = [line.strip(" #>*_`") for line in text[:1000].splitlines() if not line.startswith("```")]
    first_line = " ".join(next((line for line in lines if re.search(r"\w", line)), text[:100]).split())
    first_line = re.sub(r"(?<=.{15}[.?!。？！])\s.*", "", first_line).rstrip(".:,") or first_line
    shortened = textwrap.shorten(first_line, 56, placeholder="…")
    return shortened if len(shortened) > 1 else first_line[:56]


def switch_branch(conversation: Conversation, message: int) -> None:
    """Activate the branch through `message` that the user wrote or selected last."""
    leaves = MessageTree(conversation.pk).list_leaves(get_message(conversation, message).pk)
    latest = Message.objects.filter(pk__in=leaves).order_by(Coalesce("selected", "created").desc(), "-pk")
    select_leaf(conversation, latest.values_list("pk", flat=True)[0])


def select_leaf(conversation: Conversation, leaf: int) -> None:
    Message.objects.filter(pk=leaf).update(selected=timezone.now())
    update_conversation(conversation, leaf=leaf)


def reveal_message(conversation: Conversation, message: int) -> None:
    """Make message part of the active branch, switching branches only if it is not."""
    if message not in MessageTree(conversation.pk).get_path(conversation.leaf):
        switch_branch(conversation, message)


def format_origin(conversation: int, message: int | None = None) -> str:
    """Return the origin key of a shared message, or without message the prefix of all of the conversation's keys."""
    return f"chat:{conversation}:" + (f"message:{message}" if message else "")


def delete(user: User, pk: int) -> None:
    """Replies that are still being written stop when their rows are gone."""
    with lock_conversation(user, pk) as conversation:
        sharing.withdraw_all(user, format_origin(pk))
        conversation.delete()
