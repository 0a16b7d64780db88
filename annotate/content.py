"""What a task shows: a conversation and the responses to it."""

import hashlib
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict

from inference.messages import Message, Tool, ToolCall, format_answer, make_assistant_message
from training.records import Record, Response

MAX_RESPONSES = 9
ESCAPED_NUL = re.compile(rb"(?<!\\)((?:\\\\)*)\\u0000")  # in JSON


class Candidate(TypedDict):
    text: str
    complete: bool
    models: list[str]  # all that gave this answer
    temperatures: NotRequired[list[float]]  # at which it was sampled here
    reasoning: NotRequired[str]  # of the first that gave it
    tool_calls: NotRequired[list[ToolCall]]


class Content(TypedDict):
    context: list[Message]
    responses: list[Candidate]
    tools: NotRequired[list[Tool]]
    columns: NotRequired[dict[str, Any]]  # that an import kept with the record
    split_point: NotRequired[float]  # of a record whose prompt was masked or edited


def make_candidate(response: Response) -> Candidate:
    models = [response.model] if response.model else []
    result: Candidate = {"text": response.text, "complete": response.complete, "models": models}
    if response.reasoning:
        result["reasoning"] = response.reasoning
    if response.tool_calls:
        result["tool_calls"] = response.tool_calls
    return result


def as_response(stored_candidate: Candidate, **changes: Any) -> Response:
    fields = {"model": " = ".join(stored_candidate["models"]), **changes}
    reasoning, calls = stored_candidate.get("reasoning", ""), stored_candidate.get("tool_calls", [])
    return Response(
        stored_candidate["text"], complete=stored_candidate["complete"], reasoning=reasoning, tool_calls=calls, **fields
    )


def build_content(record: Record, responses: list[Candidate]) -> Content:
    content: Content = {"context": record.context, "responses": responses}
    if record.tools:
        content["tools"] = record.tools
    return content


def as_record(content: Content, responses: list[Response], meta: dict[str, Any] | None = None) -> Record:
    meta = content.get("columns", {}) | (meta or {})
    return Record(
        content["context"], responses, meta=meta, tools=content.get("tools", []), split_point=content.get("split_point")
    )


def anonymize_content(content: Content, order: Sequence[int]) -> dict[str, Any]:
    """What an annotator may see: the responses as messages in this order, without their models or the ids of calls."""
    messages = []
    for response in (as_response(content["responses"][index]) for index in order):
        calls: list[ToolCall] = [{"type": "function", "function": call["function"]} for call in response.tool_calls]
        messages.append(
            {**make_assistant_message(response.text, response.reasoning, calls), "complete": response.complete}
        )
    return {"context": content["context"], "responses": messages, "tools": content.get("tools", [])}


def get_answer_text(stored_candidate: Candidate) -> str:
    """The text and the tool calls, without the reasoning."""
    return (
        format_answer(as_response(stored_candidate).message)
        if "tool_calls" in stored_candidate
        else stored_candidate["text"]
    )


def merge_candidates(candidates: Iterable[Candidate]) -> list[Candidate]:
    """One candidate for each answer that is not blank, in an order that says nothing of who wrote it or how well."""
    by_answer: dict[str, Candidate] = {}
    for new in candidates:
        old = by_answer.setdefault(get_answer_text(new).strip(), new)
        if old is not new:
            old["complete"] |= new["complete"]
            old["models"] = sorted({*old["models"], *new["models"]})
            if "temperatures" in new:
                old["temperatures"] = sorted({*old.get("temperatures", []), *new["temperatures"]})
    by_answer.pop("", None)
    return [by_answer[text] for text in sorted(by_answer, key=lambda text: zlib.crc32(text.encode()))]


def compute_digest(data: bytes) -> int:
    """Fits a database's 64-bit integer."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)
