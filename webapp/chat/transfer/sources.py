"""One conversation of an export by Whetstone, ChatGPT or Open WebUI, as a common tree."""

import html
import re
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, TypeAdapter

from inference.errors import Refused
from inference.messages import ToolCall, split_reasoning
from webapp.chat import limits
from webapp.chat.transfer.exporting import FORMAT, VERSION
from webapp.replies.rows import Status, sanitize_text

CITATION = re.compile("\ue200[^\ue200\ue201]*\ue201")  # ChatGPT's marks for its own page
REASONING_BLOCK = re.compile(r'\s*<details type="reasoning"[^>]*>\s*<summary>[^<]*</summary>(.*?)</details>', re.DOTALL)
_TOOL_CALLS = TypeAdapter(list[ToolCall])
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Text = Annotated[str, BeforeValidator(lambda value: sanitize_text(value) if isinstance(value, str) else value)]


class _RetrievedPassage(BaseModel):
    text: _Text
    source: _Text
    url: _Text = Field("", pattern=r"^(/collections/[0-9]+/document/\S*)?$")


class _AttachmentPassage(BaseModel):
    heading: _Text
    text: _Text


class _Attachment(BaseModel):
    name: _Text
    passages: list[_AttachmentPassage]


class _Details(BaseModel):
    error: _Text = ""
    answered_by: _Text = ""
    passages: list[_RetrievedPassage] = []
    attachments: list[_Attachment] = Field([], max_length=limits.MAX_ATTACHMENTS_PER_MESSAGE)
    prompt_tokens: _Count = 0
    completion_tokens: _Count = 0
    dropped_messages: _Count = 0
    tokens_per_second: FiniteFloat | None = None
    score: FiniteFloat | None = None


@dataclass
class Node:
    parent: str | None
    role: str = ""
    text: str = ""
    model: str = ""
    created: datetime | None = None
    status: str = Status.DONE
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # the fields of Message that `exporting.DETAIL_FIELDS` names
    keep_empty: bool = False  # our own export's failed replies have no text
    attachments: list[dict[str, Any]] = field(default_factory=list)  # the fields of each Attachment
    written_by_user: bool = False  # of a reply
    draft_group: str | None = None  # shared by the drafts that await one choice

    @property
    def is_visible(self) -> bool:
        roles = ("user", "assistant", "tool") if self.keep_empty else ("user", "assistant")
        return self.role in roles and bool(self.keep_empty or self.text.strip() or self.reasoning)

    def split_reasoning(self) -> None:
        if self.role == "assistant" and not self.reasoning:
            message = split_reasoning(self.text)
            self.text, self.reasoning = message["content"], message.get("reasoning_content", "")


@dataclass
class Chat:
    nodes: dict[str, Node]
    current: str | None
    title: str
    created: datetime | None
    updated: datetime | None
    pinned: bool = False
    system_prompt: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    model: str = ""


def read(value: Any) -> Chat:
    """The nodes come parents first, and all are messages to show."""
    value = _as_object(value)
    inner = _as_object(value.get("chat")) or value
    if value.get("format") == FORMAT:
        chat = _parse_whetstone(value)
    elif isinstance(value.get("mapping"), dict):
        chat = _parse_chatgpt(value)
    elif isinstance(inner.get("history"), dict) or isinstance(inner.get("messages"), list):
        chat = _parse_open_webui(value, inner)
    else:
        raise Refused("it is not a chat from Whetstone, ChatGPT or Open WebUI")
    _drop_hidden_nodes(chat)
    if not (chat.nodes or chat.system_prompt or value.get("format") == FORMAT):
        raise Refused("it has no messages")
    if len(chat.nodes) > limits.MAX_MESSAGES_PER_CONVERSATION:
        raise Refused(f"it has more than {limits.MAX_MESSAGES_PER_CONVERSATION:,} messages")
    if any(
        len(node.text) + len(node.reasoning) > limits.MAX_IMPORTED_MESSAGE_CHARACTERS for node in chat.nodes.values()
    ):
        raise Refused(f"one of its messages has more than {limits.MAX_IMPORTED_MESSAGE_CHARACTERS:,} characters")
    return chat


def _drop_hidden_nodes(chat: Chat) -> None:
    """The children of a hidden node pass to its parent. Lists of children are not trusted: exports leave them out."""
    children = defaultdict(list)
    for name, node in chat.nodes.items():
        children[node.parent if node.parent in chat.nodes else None].append(name)
    visible_nodes: dict[str, Node] = {}
    visible_ancestor: dict[str | None, str | None] = {None: None}
    stack: list[str | None] = [None]
    while stack:
        current_name = stack.pop()
        if current_name is not None:
            node = chat.nodes[current_name]
            node.parent = visible_ancestor.get(node.parent)
            visible_ancestor[current_name] = current_name if node.is_visible else node.parent
            if node.is_visible:
                visible_nodes[current_name] = node
            elif node.role == "system" and node.parent is None:
                chat.system_prompt = chat.system_prompt or node.text.strip()
        stack += sorted(children[current_name], key=lambda child: _get_sort_key(chat.nodes[child]))[::-1]
    if len(visible_ancestor) <= len(chat.nodes):
        raise Refused("some of its messages are their own ancestors")
    chat.nodes, chat.current = visible_nodes, visible_ancestor.get(chat.current) or next(reversed(visible_nodes), None)


def _get_sort_key(node: Node) -> float:
    return node.created.timestamp() if node.created else 0


def _parse_whetstone(value: dict[str, Any]) -> Chat:
    if value.get("version") not in range(1, VERSION + 1):
        raise Refused("it comes from a newer Whetstone")
    nodes = {str(message.get("id")): _parse_whetstone_node(message) for message in _as_objects(value.get("messages"))}
    if value["version"] == 1:
        for node in nodes.values():
            node.split_reasoning()
    return Chat(
        nodes,
        _as_identifier(value.get("current")),
        _as_text(value.get("title")),
        _parse_time(value.get("created")),
        _parse_time(value.get("updated")),
        value.get("pinned") is True,
        _as_text(value.get("system_prompt")),
        _as_object(value.get("settings")),
        _as_text(value.get("model")),
    )


def _parse_whetstone_node(message: dict[str, Any]) -> Node:
    try:
        calls = _TOOL_CALLS.validate_python(message.get("tool_calls", []))
        # No JSON column takes NUL, NaN or half of a surrogate pair.
        calls = orjson.loads(re.sub(rb"\\(?:u0000|(.))", lambda pair: pair[0] if pair[1] else b"", orjson.dumps(calls)))
        details = _Details.model_validate(message).model_dump()
    except (ValueError, TypeError):
        raise Refused("one of its messages is damaged") from None
    attachments = details.pop("attachments")
    return Node(
        _as_identifier(message.get("parent")),
        _as_text(message.get("role")),
        _as_text(message.get("content")),
        _as_text(message.get("model")),
        _parse_time(message.get("created")),
        _as_text(message.get("status")),
        _as_text(message.get("reasoning_content")),
        calls,
        details,
        keep_empty=True,
        attachments=attachments,
        written_by_user=message.get("written_by_user") is True,
        draft_group=_as_identifier(message.get("draft_group")),
    )


def _parse_chatgpt(value: dict[str, Any]) -> Chat:
    nodes = {}
    for name, entry in value["mapping"].items():
        node = nodes[name] = Node(_as_identifier(_as_object(entry).get("parent")))
        message = _as_object(_as_object(entry).get("message"))
        metadata, content = _as_object(message.get("metadata")), _as_object(message.get("content"))
        node.created = _parse_time(message.get("create_time"))
        # What is addressed to a tool is not part of the talk.
        if not metadata.get("is_visually_hidden_from_conversation") and message.get("recipient") in ("all", None):
            node.role = _as_text(_as_object(message.get("author")).get("role"))
            node.text = CITATION.sub("", _join_parts(content.get("parts")) or _as_text(content.get("text")))
            node.model = _as_text(metadata.get("model_slug"))
    created, updated = _parse_time(value.get("create_time")), _parse_time(value.get("update_time"))
    return Chat(nodes, _as_identifier(value.get("current_node")), _as_text(value.get("title")), created, updated)


def _parse_open_webui(outer: dict[str, Any], chat: dict[str, Any]) -> Chat:
    history = _as_object(chat.get("history"))
    if messages := _as_object(history.get("messages")):
        nodes = {name: _parse_open_webui_node(_as_object(message)) for name, message in messages.items()}
    else:  # only the branch on show
        nodes = {str(n): _parse_open_webui_node(message) for n, message in enumerate(_as_objects(chat.get("messages")))}
        for number, node in enumerate(nodes.values()):
            node.parent = str(number - 1)
    return Chat(
        nodes,
        _as_identifier(history.get("currentId")),
        _as_text(outer.get("title") or chat.get("title")),
        _parse_time(outer.get("created_at") or chat.get("timestamp")),
        _parse_time(outer.get("updated_at")),
        outer.get("pinned") is True,
        _as_text(_as_object(chat.get("params")).get("system")),
    )


def _parse_open_webui_node(message: dict[str, Any]) -> Node:
    output = _as_objects(message.get("output"))
    text = "\n\n".join(_join_parts(item.get("content")) for item in output if item.get("type") == "message")
    reasoning = "\n\n".join(
        _join_parts(item.get("content") or item.get("summary")) for item in output if item.get("type") == "reasoning"
    )
    text = text or _join_parts(message.get("content"))
    if reasoning_match := REASONING_BLOCK.match(text):
        reasoning, text = (
            html.unescape(re.sub(r"(?m)^> ?", "", reasoning_match[1])),
            text[reasoning_match.end() :].lstrip(),
        )
    role, model = _as_text(message.get("role")), _as_text(message.get("model"))
    node = Node(_as_identifier(message.get("parentId")), role, text, model, _parse_time(message.get("timestamp")))
    node.reasoning = reasoning.strip()
    node.split_reasoning()
    return node


def _join_parts(parts: Any) -> str:
    """A string, or a list of strings and of objects that hold a text or stand for a file."""
    if not isinstance(parts, list):
        return _as_text(parts)
    texts = [_as_text(part.get("text", "[attachment]") if isinstance(part, dict) else part) for part in parts]
    return "\n\n".join(filter(None, texts))


def _as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _as_objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _as_text(value: Any) -> str:
    return sanitize_text(value) if isinstance(value, str) else ""


def _as_identifier(value: Any) -> str | None:
    return str(value) if isinstance(value, str | int) else None


def _parse_time(value: Any) -> datetime | None:
    """From ISO 8601, or from seconds or milliseconds since 1970."""
    try:
        if isinstance(value, str):
            return datetime.fromisoformat(value).astimezone(UTC)
        return datetime.fromtimestamp(value / 1000 if value > 1e11 else value, UTC)
    except (TypeError, ValueError, OverflowError, OSError):
        return None
