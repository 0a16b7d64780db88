"""Stored completions as training records."""

from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from inference.messages import Message
from inference.wire.chat import WireMessage
from training.records import Record, Response
from webapp.api.models import Rating, StoredCompletion

# Kept in `meta["request"]`, so that a test case is asked as its caller asked it.
REQUEST_OPTIONS = (
    *("response_format", "tool_choice", "stop", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)
_read_messages = TypeAdapter(list[WireMessage]).validate_python


def to_record(stored: StoredCompletion) -> Record:
    """A correction outranks the answer and a thumb down marks it bad. Without feedback, all the choices tie."""
    responses = list_responses(stored)
    if stored.rating or stored.correction:
        judged = replace(responses[stored.choice], bad=stored.rating == Rating.DOWN)
        responses = [Response(stored.correction), replace(judged, rank=1)] if stored.correction else [judged]
    return replace(to_prompt(stored), responses=responses)


def to_prompt(stored: StoredCompletion) -> Record:
    """Return the request as a record without responses."""
    request = stored.request
    # Other keys of `meta` have meanings of their own, which a caller's metadata must not take on.
    meta: dict[str, Any] = {f"metadata.{key}": value for key, value in stored.metadata.items()}
    meta["completion"] = stored.public_id
    options = {name: request[name] for name in REQUEST_OPTIONS if request.get(name) is not None}
    if max_tokens := request.get("max_completion_tokens") or request.get("max_tokens"):
        options["max_tokens"] = max_tokens
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if options:
        meta["request"] = options
    context: Any = _read_messages(request["messages"])
    return Record(context, meta=meta, tools=request.get("tools") or [])


def list_responses(stored: StoredCompletion) -> list[Response]:
    return [_to_response(choice, stored.model) for choice in stored.completion["choices"]]


def _to_response(choice: dict[str, Any], model: str) -> Response:
    message: Message = _read_messages([choice["message"]])[0]
    return Response(
        message["content"],
        complete=choice["finish_reason"] != "length",
        model=model,
        reasoning=message.get("reasoning_content", ""),
        tool_calls=message.get("tool_calls", []),
    )
