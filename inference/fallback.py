"""Sending a request to a second model when the first fails, is too slow, breaks its schema or is not confident."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import aclosing
from typing import Literal

from inference.errors import ContextFull, Refused
from inference.protocol import Completion, Delta, Event, Fallback, Generate
from inference.streams import Collector, Events
from inference.transport import Filtered

logger = logging.getLogger(__name__)
TIMER_RESOLUTION_SECONDS = 0.01  # A new timer for each token of a burst would cost more than relaying it.
Reason = Literal["error", "timeout", "context", "schema", "confidence"]


class _RejectedError(Exception):
    """The first model's attempt is discarded, for `reason`."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(detail)
        self.reason = reason


def compute_confidence(completion: Completion) -> float:
    """Return the probability that the model gave its whole answer. An unfinished or unscored answer gets 0."""
    if not (completion.tokens and completion.finish.complete):
        return 0.0
    return math.exp(min(0.0, math.fsum(token.logprob for token in completion.tokens)))


def enable_confidence(request: Generate) -> Generate:
    """Return `request` with greedy decoding and log-probabilities, as a threshold is both calibrated and applied."""
    sampling = request.sampling.model_copy(update={"temperature": 0})
    return request.model_copy(update={"sampling": sampling, "logprobs": request.logprobs or 0})


async def stream_with_fallback(
    stream: Callable[[Generate], Events],
    request: Generate,
    *,
    buffered: bool = False,
    on_fallback: Callable[[Reason], None] = lambda reason: None,
) -> Events:
    """Yield the events of `request.model` or, if it fails before one has been yielded, those of its fallback.

    `stream` runs one attempt. With `buffered`, nothing is yielded until the first model has finished, so that a failure
    in mid-answer also falls back. An answer whose schema or confidence must be checked is always buffered.
    """
    fallback = request.model.fallback
    assert fallback is not None
    first_request = request.model_copy(update={"model": request.model.model_copy(update={"fallback": None})})
    if fallback.min_confidence is not None:
        first_request = enable_confidence(first_request)
    buffered = buffered or fallback.min_confidence is not None or request.json_schema is not None
    try:
        if (fallback.min_confidence or 0) > 1:
            raise _RejectedError("confidence")
        async with aclosing(stream(first_request)) as events:
            received = await _receive(events, request, fallback, until_end=buffered)
            if buffered:
                await _check_answers(received, request, fallback)
            for event in received:
                if request.logprobs is None and isinstance(event, Delta):
                    event.tokens = []  # They were asked for only to measure confidence.
                yield event
            async for event in events:
                yield event
        return
    except _RejectedError as rejection:
        if rejection.reason != "confidence":
            names = request.model.name, fallback.model.name
            logger.warning("Falling back from %s to %s (%s). %s", *names, rejection.reason, rejection)
        on_fallback(rejection.reason)
    async with aclosing(stream(request.model_copy(update={"model": fallback.model}))) as events:
        async for event in events:
            yield event


async def _receive(events: Events, request: Generate, fallback: Fallback, *, until_end: bool) -> list[Event]:
    """Return the first event, or all of them. Raise `_RejectedError` for a failure that the fallback should cover.

    A background request waits as long as it takes and falls back only for its own length. Its job tries again after
    an outage, and so never measures or learns from the fallback by accident.
    """
    is_background = request.priority == "background"
    loop = asyncio.get_running_loop()
    received: list[Event] = []
    try:
        async with asyncio.timeout(None if is_background else fallback.timeout_seconds) as timeout:
            rescheduled_at = loop.time()
            async for event in events:
                received.append(event)
                if not until_end:
                    break
                if not is_background and loop.time() - rescheduled_at > TIMER_RESOLUTION_SECONDS:
                    rescheduled_at = loop.time()
                    timeout.reschedule(rescheduled_at + fallback.timeout_seconds)
    except TimeoutError:
        raise _RejectedError("timeout", f"No token came for {fallback.timeout_seconds:g} seconds.") from None
    except Refused as error:
        if isinstance(error, Filtered) or (is_background and not isinstance(error, ContextFull)):
            raise
        raise _RejectedError("context" if isinstance(error, ContextFull) else "error", str(error)) from None
    return received


async def _check_answers(events: list[Event], request: Generate, fallback: Fallback) -> None:
    if fallback.min_confidence is None and request.json_schema is None and not request.tools:
        return
    collector = Collector()
    for event in events:
        collector.add(event)
    for completion in collector.get_completions():
        if fallback.min_confidence is not None and compute_confidence(completion) < fallback.min_confidence:
            raise _RejectedError("confidence")
        if not await asyncio.to_thread(_matches_schemas, completion, request):
            raise _RejectedError("schema", "The answer is not valid against the request's schema.")


def _matches_schemas(completion: Completion, request: Generate) -> bool:
    """Check each tool call against its tool's parameters or, without calls, the text against `response_format`."""
    from inference import schema_check  # It imports jsonschema, which most requests do not need.

    if calls := [call["function"] for call in completion.finish.tool_calls]:
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in request.tools}
        return all(
            call["name"] in schemas and schema_check.is_valid(call["arguments"], schemas[call["name"]])
            for call in calls
        )
    if request.json_schema is None or request.continue_last:
        return True
    return schema_check.is_valid_json(completion.text, request.json_schema)
