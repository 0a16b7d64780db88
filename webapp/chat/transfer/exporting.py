"""JSON holds the whole tree and can be imported again. Markdown holds the active branch."""

from collections import defaultdict
from collections.abc import Iterator
from html import escape
from typing import Any

import orjson
from django.db.models import QuerySet

from inference.messages import format_answer
from webapp.chat.attachments import format_text
from webapp.chat.models import Attachment, Conversation, Message
from webapp.chat.tree import MessageTree

FORMAT, VERSION = "whetstone-chat", 2  # version 1 kept a thought between tags in the content
DETAIL_FIELDS = (
    "error",
    "prompt_tokens",
    "completion_tokens",
    "dropped_messages",
    "tokens_per_second",
    "score",
    "answered_by",
    "passages",
)
SPEAKERS: dict[str, str] = {Message.Role.USER: "You", Message.Role.TOOL: "Tool result"}
PAGE_SIZE = 50


def as_values(conversations: QuerySet[Conversation]) -> Iterator[dict[str, Any]]:
    ids = sorted(conversations.values_list("pk", flat=True))
    for start in range(0, len(ids), PAGE_SIZE):
        page = ids[start : start + PAGE_SIZE]
        messages = defaultdict(list)
        # Conversations first: a leaf that is read later than the messages might not be among them.
        rows = list(Conversation.objects.filter(pk__in=page).order_by("pk"))
        attachments = defaultdict(list)
        for attachment in Attachment.objects.filter(message__conversation__in=page).order_by("pk"):
            attachments[attachment.message_id].append({"name": attachment.name, "passages": attachment.passages})
        for message in Message.objects.filter(conversation__in=page).order_by("pk"):
            messages[message.conversation_id].append(_serialize_message(message, attachments[message.pk]))
        for conversation in rows:
            yield {
                "format": FORMAT,
                "version": VERSION,
                "title": conversation.title,
                "pinned": conversation.pinned,
                "created": conversation.created.isoformat(),
                "updated": conversation.updated.isoformat(),
                "model": conversation.model_name,
                "system_prompt": conversation.system_prompt,
                "settings": conversation.settings,
                "current": conversation.leaf,
                "messages": messages[conversation.pk],
            }


def _serialize_message(message: Message, attachments: list[dict[str, Any]]) -> dict[str, Any]:
    optional = {name: getattr(message, name) for name in DETAIL_FIELDS} | {
        "attachments": attachments,
        "written_by_user": message.role == Message.Role.ASSISTANT and bool(message.request) and not message.model_name,
        "draft_group": str(message.request) if message.comparing else "",
    }
    return {
        "id": message.pk,
        "parent": message.parent_id,
        **message.message,
        "role": message.role,
        "model": message.model_name,
        "status": message.status,
        "created": message.created.isoformat(),
        **{name: value for name, value in optional.items() if value},
    }


def as_json(conversations: QuerySet[Conversation]) -> Iterator[bytes]:
    yield b"["
    for number, value in enumerate(as_values(conversations)):
        yield b",\n" * bool(number) + orjson.dumps(value, option=orjson.OPT_INDENT_2)
    yield b"]\n"


def as_markdown(conversation: Conversation) -> Iterator[str]:
    yield f"# {conversation}\n"
    if conversation.system_prompt:
        yield f"\n## System prompt\n\n{_close_code_fence(conversation.system_prompt)}\n"
    path = MessageTree(conversation.pk).get_path(conversation.leaf)
    for message in Message.objects.filter(pk__in=path).order_by("pk").prefetch_related("attachments"):
        yield f"\n## {SPEAKERS.get(message.role) or message.author or 'Assistant'}\n\n"
        for attachment in message.attachments.all():
            yield _format_details(f"Attachment: {escape(attachment.name)}", format_text(attachment))
        if reasoning := message.reasoning.strip():
            yield _format_details("Reasoning", reasoning)
        yield f"{_close_code_fence(format_answer(message.message).strip())}\n"
        if sources := [passage.source for passage in message.get_passages()]:
            yield f"\nSources: {'; '.join(dict.fromkeys(sources))}\n"


def _format_details(summary: str, text: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{_close_code_fence(text)}\n\n</details>\n\n"


def _close_code_fence(text: str) -> str:
    """Close a code block that `text` leaves open, which would otherwise take in the rest of the file."""
    from webapp.replies.markdown.render import parse  # It is slow to import.

    if "```" not in text and "~~~" not in text:
        return text
    last_token = parse(f"{text}\n\nA following paragraph")[-1]
    return f"{text}\n{last_token.markup}" if last_token.type == "fence" else text
