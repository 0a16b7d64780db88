"""The messages of a conversation, in the form that chat templates take.

Apart from `protocol`, so that code which only stores messages need not load pydantic. Optional keys are left out when
they are empty, so that a plain message is always just a role and a content.
"""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

Role = Literal["system", "user", "assistant", "tool"]
# A tool's definition, as OpenAI writes it: {"type": "function", "function": {"name", "description", "parameters"}}.
Tool = dict[str, Any]


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]  # parsed; only OpenAI's wire format holds them as a JSON string


class ToolCall(TypedDict):
    type: Literal["function"]
    function: FunctionCall
    id: NotRequired[str]
    extra_content: NotRequired[dict[str, Any]]  # a provider's data, such as Gemini's thought signature, to send back


class Message(TypedDict):
    role: Role
    content: str  # of an assistant, the answer without its reasoning
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]  # of a tool's result: the call that it answers
    name: NotRequired[str]  # of a tool's result: the tool


def make_assistant_message(content: str, reasoning: str = "", tool_calls: Sequence[ToolCall] = ()) -> Message:
    message = Message(role="assistant", content=content)
    if reasoning:
        message["reasoning_content"] = reasoning
    if tool_calls:
        message["tool_calls"] = list(tool_calls)
    return message


def normalize_message(message: Message) -> dict[str, Any]:
    """The message with its keys in one order and without empty optional ones, for storing and hashing."""
    optional = ("reasoning_content", "tool_calls", "tool_call_id", "name")
    present = {key: value for key in optional if (value := message.get(key))}
    return {"role": message["role"], "content": message["content"], **present}


def prepend_system_prompt(messages: list[Message], system_prompt: str) -> list[Message]:
    """Return `messages` with `system_prompt` first, unless they have a system message already."""
    if not system_prompt or any(message["role"] == "system" for message in messages):
        return messages
    return [Message(role="system", content=system_prompt), *messages]


def append_system_text(messages: list[Message], text: str) -> list[Message]:
    """Return `messages` with `text` at the end of their opening system message, which is added if there is none."""
    if text and messages and messages[0]["role"] == "system":
        return [Message(role="system", content=f"{messages[0]['content']}\n\n{text}"), *messages[1:]]
    return [Message(role="system", content=text), *messages] if text else messages


def generate_call_id() -> str:
    """Return a tool call id of nine letters and digits, the only form that Mistral's templates accept."""
    return secrets.token_hex(5)[:9]


def assign_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Every call with an id, and every result with its call's id and tool. A result without an id answers in order."""
    linked: list[Message] = []
    unanswered: dict[str, str] = {}  # id -> tool
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [{**call, "id": call.get("id") or f"call{count + i:05}"} for i, call in enumerate(calls)]
            count += len(calls)
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            same_tool = (id for id, tool in unanswered.items() if tool == message.get("name"))
            call_id = message.get("tool_call_id") or next(same_tool, next(iter(unanswered)))
            if tool := unanswered.pop(call_id, ""):
                message = {**message, "tool_call_id": call_id, "name": message.get("name") or tool}
        linked.append(message)
    return linked


_REASONING_START = re.compile(r"\s*<(think|thinking|reasoning)>")
_REASONING_END = "</think>\n"


def split_reasoning(text: str) -> Message:
    """The assistant's message in a text that begins with a thought between tags, as version 0.1.0 and many files do.

    A thought that never ends is all reasoning. Where a chat template wrote the opening tag, the text has only the
    closing one, at the end of a line. Any other text is returned unchanged as the content.
    """
    if opened := _REASONING_START.match(text):
        reasoning, _, content = text[opened.end() :].partition(f"</{opened[1]}>")
    else:
        reasoning, closed, content = text.partition(_REASONING_END)
        if not closed or "<think>" in reasoning or reasoning.count("```") % 2:
            return make_assistant_message(text)
    return make_assistant_message(content.lstrip(), reasoning.strip())


def extract_reasoning(message: Message) -> Message:
    """Move reasoning in `<think>` tags from an assistant message's content to `reasoning_content`."""
    tagged = message["role"] == "assistant" and "think>" in message["content"]
    return message | split_reasoning(message["content"]) if tagged and not message.get("reasoning_content") else message


def format_answer(message: Message) -> str:
    """Return the text that a judge or reward model reads: the content, then each tool call as `name(arguments)`."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [f"{function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})" for function in functions]
    return "\n".join(filter(None, [extract_reasoning(message)["content"], *calls]))
