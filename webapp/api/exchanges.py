"""One completion request of any protocol, from its parsed body to its reply: generated, or replayed for a retry."""

import weakref
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from channels.db import database_sync_to_async
from django.http import HttpResponse

from inference.errors import NotFound
from inference.protocol import Completion, Delta
from inference.streams import Events
from inference.wire import requests
from inference.wire.errors import UnsupportedParameter
from inference.wire.replies import CompletionWriter
from inference.wire.stored import read_completions, read_origin
from webapp.accounts import idempotency
from webapp.accounts.models import Receipt
from webapp.api import serving, storage_quota
from webapp.api.handler import run_short_query
from webapp.api.models import StoredCompletion
from webapp.api.views import ApiRequest, run_parser

_run_in_any_thread = partial(database_sync_to_async, thread_sensitive=False)  # A stream outlives the view's thread.


class Exchange:
    """`writer` holds the reply's id, and writes it as a chat or text completion."""

    writer: CompletionWriter

    def describe_origin(self) -> dict[str, Any]:
        raise NotImplementedError

    def stream_events(self) -> Events:
        raise NotImplementedError

    async def complete(self) -> list[Completion]:
        raise NotImplementedError


class _GeneratedExchange(Exchange):
    def __init__(self, call: serving.ApiCall, body: requests.CompletionBody, receipt: Receipt | None) -> None:
        self.call, self.receipt = call, receipt
        self.writer = CompletionWriter(body, call.describe_origin)

    def describe_origin(self) -> dict[str, Any]:
        return self.call.describe_origin()

    def stream_events(self) -> Events:
        return self._release_receipt_after(self.call.stream_events()) if self.receipt else self.call.stream_events()

    async def complete(self) -> list[Completion]:
        try:
            return await self.call.complete()
        finally:
            await _release_receipt(self.receipt)

    async def _release_receipt_after(self, events: Events) -> Events:
        try:
            async with aclosing(events):
                async for event in events:
                    yield event
        finally:
            await _release_receipt(self.receipt)


class _ReplayedExchange(Exchange):
    def __init__(self, completion: dict[str, Any], body: requests.CompletionBody) -> None:
        self.completion = completion
        self.writer = CompletionWriter(body, self.describe_origin)
        self.writer.head |= {"id": completion["id"], "created": completion["created"]}

    def describe_origin(self) -> dict[str, Any]:
        return read_origin(self.completion)

    async def stream_events(self) -> Events:
        for completion in await self.complete():
            yield Delta(completion.finish.index, completion.text, completion.tokens, completion.reasoning)
            yield completion.finish

    async def complete(self) -> list[Completion]:
        return read_completions(self.completion)


async def start_exchange(
    request: ApiRequest,
    body: requests.CompletionBody,
    get_stored_body: Callable[[], dict[str, Any]],
    *,
    truncate: bool = False,
) -> Exchange:
    """`get_stored_body` returns the request in the shape of a chat completion's, and is called only to store it."""
    if body.whetstone:
        raise UnsupportedParameter("whetstone", "The parameter 'whetstone' is not supported.")
    caller = request.caller
    prompt: Any = body.messages if isinstance(body, requests.ChatBody) else getattr(body, "prompt", [""])[0]
    target = await serving.resolve_target(caller, body.model, prompt, end_user=str(body.user))
    generations = await run_parser(request, partial(body.build_requests, target.spec, owner=str(caller.user.pk)))
    if truncate:
        generations = [generation.model_copy(update={"truncate": True}) for generation in generations]
    should_store = body.store and isinstance(body, requests.ChatBody)

    async def store(completions: list[Completion]) -> None:
        await call.store(get_stored_body(), exchange.writer.build_response(completions), receipt)

    on_complete = store if should_store else None
    call = serving.ApiCall(
        caller, target, generations, body_bytes=len(request.body), stream=body.stream, on_complete=on_complete
    )
    receipt = None
    if should_store:
        await run_short_query(storage_quota.check_quota, caller.user, len(request.body))
        if request.headers.get("Idempotency-Key"):
            claimed = await _run_in_any_thread(_claim_key)(request)
            if not isinstance(claimed, Receipt):
                return _ReplayedExchange(claimed, body)
            receipt = claimed
            # A stream that is cancelled before it starts runs no `finally`.
            weakref.finalize(call, idempotency.stop_renewing, receipt)
    exchange = _GeneratedExchange(call, body, receipt)
    return exchange


def _claim_key(request: ApiRequest) -> Receipt | dict[str, Any]:
    """Return a receipt for the first request with its Idempotency-Key, and for a retry the stored completion."""
    user = request.caller.user
    claimed = idempotency.claim(user, request.headers["Idempotency-Key"], idempotency.compute_fingerprint(request))
    if not isinstance(claimed, HttpResponse):
        return claimed
    stored = StoredCompletion.objects.filter(user=user, public_id=claimed.text).only("completion_json").first()
    if stored is None:
        raise NotFound(f"That Idempotency-Key made the completion {claimed.text}, which has been deleted.")
    return stored.completion


async def _release_receipt(receipt: Receipt | None) -> None:
    """Let a retry start at once if the reply was not stored."""
    if receipt:
        await _run_in_any_thread(idempotency.complete_receipt)(receipt, None)
