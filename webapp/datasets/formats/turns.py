"""Messages and their loss masks, in the spellings of OpenAI, Anthropic, TRL, ShareGPT, LLaMA-Factory and ms-swift."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from inference.messages import Message, Role, ToolCall, make_assistant_message, split_reasoning
from training.records import Response
from webapp.datasets.formats.base import BadRowError, Fields, format_value
from webapp.datasets.formats.tools import CALL_KEYS, iter_unused_call_keys, parse_tool_calls
from webapp.datasets.formats.values import (
    NO,
    YES,
    is_blank,
    parse_list,
    parse_number,
    parse_optional_text,
    parse_text,
    to_keyword,
)

CALL_ROLES = ("function_call", "tool_call")  # The content of such a turn is its call, as JSON.
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
CONTENT_KEYS = ("content", "value", "text")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
LOSS_KEYS = ("weight", "loss", "train", "training", "loss_mask", "loss_weight")  # false or 0: the turn has no loss
MASKED_KEY = "masked"  # torchtune's; true: the turn has no loss
PART_KINDS: dict[Any, str] = {
    **dict.fromkeys((None, "text", "input_text", "output_text"), "text"),
    **dict.fromkeys(REASONING_KEYS, "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
    "tool_result": "result",
}
_SHARED_KEYS = frozenset(("role", "from", *CONTENT_KEYS, *LOSS_KEYS, MASKED_KEY))
_USED_KEYS = {
    "assistant": _SHARED_KEYS | {*REASONING_KEYS, "tool_calls", "function_call"},
    "tool": _SHARED_KEYS | {"tool_call_id", "name"},
}
_USED_PART_KEYS = frozenset(("type", "tool_use_id", *CONTENT_KEYS, *REASONING_KEYS))


class Turn(NamedTuple):
    message: Message
    has_loss: bool | None = None  # None: the file does not say


class _Parts(NamedTuple):
    text: Any
    reasoning: str
    calls: list[ToolCall]
    results: list[Message]


def parse_turns(value: Any, what: str, *, verbatim: bool = False) -> list[Turn]:
    """Parse one message or a list of them. Reasoning between tags is taken out of an answer unless `verbatim`."""
    turns: list[Turn] = []
    for item in [value] if isinstance(value, dict) else parse_list(value, what):
        for message in _parse_item(item, what, verbatim):
            has_loss = _parse_loss_flag(item, what) if message["role"] == "assistant" else None
            if _get_speaker(item) == "tool_call" and turns and turns[-1].message["role"] == "assistant":
                turns[-1] = _append_calls(turns[-1], message["tool_calls"], has_loss)
            elif message["role"] != "system" or message["content"].strip():
                turns.append(Turn(message, has_loss))
    if not turns:
        raise BadRowError(f"{what} is {'missing' if value is None else 'empty'}")
    return turns


def parse_messages(value: Any, what: str, *, verbatim: bool = False) -> list[Message]:
    return [turn.message for turn in parse_turns(value, what, verbatim=verbatim)]


def parse_message(value: Any, what: str) -> Message:
    return _parse_item(value, what, verbatim=False)[-1]


def parse_reply(content: Any, reasoning: Any, calls: Any, what: str, *, verbatim: bool = False) -> Message:
    """Return an assistant's message, which needs a text or a tool call."""
    tool_calls = parse_tool_calls(calls, what) if calls else []
    answer = parse_optional_text(content, what) if tool_calls else parse_text(content, what)
    reasoning_text = parse_optional_text(reasoning, f"the reasoning of {what}") if reasoning else ""
    if not (reasoning_text or verbatim) and "<" in answer:
        parts = split_reasoning(answer)
        answer, reasoning_text = parts["content"], parts.get("reasoning_content", "")
        if not (tool_calls or answer.strip()):
            raise BadRowError(f"{what} has reasoning but no answer")
    return make_assistant_message(answer, reasoning_text, tool_calls)


def as_response(turn: Message) -> Response:
    return Response(turn["content"], reasoning=turn.get("reasoning_content", ""), tool_calls=turn.get("tool_calls", []))


def iter_unused_keys(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield (path, value) for each key in the messages of `value`, their calls and their parts that is not read."""
    if isinstance(value, dict) and "messages" in value:  # OpenAI's preference form
        value = value["messages"]
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or (role := ROLES.get(_get_speaker(item))) is None:
            continue
        yield from _iter_other_keys(item, _USED_KEYS.get(role, _SHARED_KEYS), "")
        if role == "assistant":
            calls = item.get("tool_calls") or item.get("function_call")
            if not calls and _get_speaker(item) in CALL_ROLES:
                calls = _get_content(item)
            yield from ((f"tool_calls.{key}", unused) for key, unused in iter_unused_call_keys(calls))
        if role != "tool" and isinstance(content := _get_content(item), list):
            for part in content:
                yield from _iter_other_keys(part, _USED_PART_KEYS | CALL_KEYS, "content.")


def _iter_other_keys(item: Any, used_keys: frozenset[str], prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(item, dict) and not item.keys() <= used_keys:
        yield from ((f"{prefix}{key}", item[key]) for key in item if key not in used_keys and not is_blank(item[key]))


def _get_speaker(item: Fields) -> str:
    return to_keyword(item.get("role") or item.get("from"))


def _get_content(item: Fields, keys: tuple[str, ...] = CONTENT_KEYS) -> Any:
    for key in keys:
        if item.get(key) is not None:
            return item[key]
    return None


def _parse_item(item: Any, what: str, verbatim: bool) -> list[Message]:
    """Return the messages of one list item. That is one, except that Anthropic puts tool results in a user's turn."""
    if not isinstance(item, dict):
        raise BadRowError(f"{what} holds {format_value(item)}, not a message")
    speaker = _get_speaker(item)
    if (role := ROLES.get(speaker)) is None:
        stated = format_value(item.get("role") or item.get("from"))
        raise BadRowError(f"{what} has the role {stated}; system, user, assistant and tool are supported")
    content, where = _get_content(item), f"the {role} turn in {what}"
    if role == "tool":
        return [_parse_tool_result(content, item.get("tool_call_id"), item.get("name"))]
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker in CALL_ROLES and not calls:
        calls, content = parse_tool_calls(content, where), ""
    parts = _parse_parts(content, what) if isinstance(content, list) else _Parts(content, "", [], [])
    if role == "assistant" and not parts.results:
        reasoning = next((item[key] for key in REASONING_KEYS if item.get(key)), parts.reasoning)
        return [parse_reply(parts.text, reasoning, calls or parts.calls, where, verbatim=verbatim)]
    if parts.calls or parts.reasoning or role == "assistant":
        raise BadRowError(f"{where} holds a kind of content that belongs to another role")
    if parts.results and not parts.text.strip():
        return parts.results
    text = parse_optional_text(parts.text, where) if role == "system" else parse_text(parts.text, where)
    return [*parts.results, {"role": role, "content": text}]


def _parse_parts(content: list[Any], what: str) -> _Parts:
    texts: dict[str, list[str]] = {"text": [], "reasoning": []}
    calls: list[ToolCall] = []
    results: list[Message] = []
    for part in content:
        kind = _get_part_kind(part)
        if kind == "call":
            calls += parse_tool_calls(_get_content(part) or part, what)
        elif kind == "result":
            results.append(_parse_tool_result(_get_content(part), part.get("tool_use_id"), None))
        elif kind and isinstance(text := _get_content(part, (*REASONING_KEYS, *CONTENT_KEYS)), str):
            texts[kind].append(text)
        else:
            raise BadRowError(f"{what} holds content other than text: {format_value(part)}")
    return _Parts("".join(texts["text"]), "".join(texts["reasoning"]), calls, results)


def _get_part_kind(part: Any) -> str | None:
    is_typed = isinstance(part, dict) and isinstance(part.get("type"), str | None)
    return PART_KINDS.get(part.get("type")) if is_typed else None


def _parse_tool_result(content: Any, call_id: Any, tool_name: Any) -> Message:
    if isinstance(content, list) and content and all(_is_text_part(part) for part in content):
        content = _parse_parts(content, "a tool's result").text
    if isinstance(content, (list, dict)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    result: Message = {"role": "tool", "content": parse_optional_text(content, "a tool's result")}
    if call_id := parse_optional_text(call_id, "tool_call_id"):
        result["tool_call_id"] = call_id
    if tool_name := parse_optional_text(tool_name, "a tool's name"):
        result["name"] = tool_name
    return result


def _is_text_part(part: Any) -> bool:
    return _get_part_kind(part) == "text" and "type" in part


def _parse_loss_flag(item: Fields, what: str) -> bool | None:
    flags = []
    for key in item.keys() & {*LOSS_KEYS, MASKED_KEY}:
        if is_blank(value := item[key]):
            continue
        word = to_keyword(value)
        is_set = word in YES if word in YES + NO else parse_number(value, f"the {key} of a turn in {what}") > 0
        flags.append(is_set != (key == MASKED_KEY))
    return all(flags) if flags else None


def _append_calls(turn: Turn, calls: list[ToolCall], has_loss: bool | None) -> Turn:
    """ms-swift writes each call of a turn as a message of its own, after the turn's text."""
    message: Message = {**turn.message, "tool_calls": [*turn.message.get("tool_calls", ()), *calls]}
    stated = [flag for flag in (turn.has_loss, has_loss) if flag is not None]
    return Turn(message, all(stated) if stated else None)
