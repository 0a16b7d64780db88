"""Serving one generation request, whatever its wire protocol: its target, its quotas, and storing it on request."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from contextvars import Context
from typing import Any

from channels.db import database_sync_to_async

from inference.errors import NotFound
from inference.messages import Message
from inference.protocol import Completion, Delta, Generate
from inference.streams import Collector, Events
from inference.wire.chat import write_messages
from inference.wire.errors import BadParameter, UnsupportedParameter
from webapp.accounts.models import Receipt
from webapp.api import actions, stored
from webapp.api.callers import Caller
from webapp.api.handler import run_short_query
from webapp.serving import routing
from webapp.serving.generation import Generation
from webapp.serving.targets import Target

ROUTE_LIFETIME_SECONDS = 600  # A model's files may be at signed URLs, which expire.
_routes: dict[tuple[str, bool], tuple[str | None, float, routing.Route]] = {}  # with the catalog's stamp and an expiry
_storing_tasks: set[asyncio.Task[None]] = set()


async def resolve_target(caller: Caller, name: str, prompt: Sequence[Message] | str, end_user: str = "") -> Target:
    """Return what answers `name`. It takes no query until the catalog changes.

    The arm of a rollout is stable for `end_user` or, without one, for a conversation, which is known by its opening.
    """
    cache_key = name, caller.user.is_admin
    stamp, expires, route = _routes.get(cache_key, (None, 0.0, None))
    if route is None or stamp != caller.catalog_stamp or expires < time.monotonic():
        route = await run_short_query(_load_route, name, caller)
        _routes[cache_key] = caller.catalog_stamp, time.monotonic() + ROUTE_LIFETIME_SECONDS, route
    if route.candidate is None:
        return route.live
    return route.choose_target(f"user:{end_user}" if end_user else f"conversation:{_get_opening(prompt)}")


def _load_route(name: str, caller: Caller) -> routing.Route:
    try:
        route = routing.load_route(name, caller.user)
    except NotFound as error:
        raise actions.ModelNotFound(str(error)) from None
    for target in filter(None, [route.live, route.live.shadow, route.candidate]):
        _ = target.spec  # Build it on this thread, since it may list the model's files in storage.
    return route


def _get_opening(prompt: Sequence[Message] | str) -> str:
    if isinstance(prompt, str):
        return prompt
    return next((message["content"] for message in prompt if message["role"] == "user"), "")


class ApiCall:
    """`requests` has a `Generate` for each prompt, built with `target.spec`. `body_bytes` is the request's size.

    `on_complete` is awaited with the completions before the last event, so that an id can be used at once.
    """

    def __init__(
        self,
        caller: Caller,
        target: Target,
        requests: Sequence[Generate],
        *,
        body_bytes: int,
        stream: bool,
        on_complete: Callable[[list[Completion]], Awaitable[None]] | None = None,
    ) -> None:
        caller.check_budget()
        self._caller, self._body_bytes, self._on_complete = caller, body_bytes, on_complete
        self._collector = Collector()
        self._collects = on_complete is not None or not stream
        self._sample_count = len(requests) * requests[0].n
        self.generation = Generation(target, requests, key_id=caller.key_id, buffered=not stream)
        self._check_logprobs(target, requests[0])

    async def stream_events(self) -> Events:
        user = self._caller.user
        with (
            actions.SAMPLES.reserve(user, self._sample_count),
            actions.BODY_BYTES.reserve(user, self._body_bytes),
            actions.LOGPROBS.reserve(user) as reserve_logprobs,
        ):
            async with aclosing(self.generation.stream()) as events:
                async for event in events:
                    if self._collects:
                        if isinstance(event, Delta) and event.tokens:
                            reserve_logprobs(sum(1 + len(token.top) for token in event.tokens))
                        self._collector.add(event)
                    yield event
        if self._on_complete:
            await self._on_complete(self._collector.get_completions())

    async def complete(self) -> list[Completion]:
        """For a call that is not streamed."""
        async with aclosing(self.stream_events()) as events:
            async for _ in events:
                pass
        return self._collector.get_completions()

    def describe_origin(self) -> dict[str, Any]:
        """Return the response's fields that say who answered. They are final from the first event on."""
        target, origin = self.generation.target, {"model": self.generation.model_name}
        if target.revision is None:
            return origin
        return origin | {
            "deployment": target.name,
            "revision": target.revision.number,
            "system_fingerprint": target.reference,
        }

    async def store(self, body: dict[str, Any], completion: dict[str, Any], receipt: Receipt | None = None) -> None:
        """Store a chat completion's request `body` and response, and later the reply to its shadow request.

        What a revision added to the prompt is stored with it, so that training on it equals serving.
        """
        target, prompt = self.generation.target, self.generation.requests[0].prompt
        was_extended = self.generation.passages or len(prompt) != len(body["messages"])
        if target.revision and was_extended and not isinstance(prompt, str):
            body = body | {"messages": write_messages(prompt)}
        # A stream outlives the view's thread.
        store = database_sync_to_async(stored.store_completion, thread_sensitive=False)
        await store(self._caller.user, body, completion, target.revision, receipt)
        if self.generation.shadow_task and target.shadow:
            storing = _store_shadow_reply(completion["id"], target.shadow, self.generation.shadow_task)
            task = asyncio.create_task(storing, context=Context())
            _storing_tasks.add(task)
            task.add_done_callback(_storing_tasks.discard)

    def _check_logprobs(self, target: Target, request: Generate) -> None:
        if request.logprobs is None:
            return
        if not target.model.info.get("logprobs", True):
            raise UnsupportedParameter("logprobs", f"The server of {target.name} gives no log-probabilities.")
        max_tokens = min(request.sampling.max_tokens, target.model.info.get("context_length") or 2**31)
        is_held = self._collects or target.fallback is not None
        if is_held and self._sample_count * max_tokens * (1 + request.logprobs) > actions.LOGPROBS.limit:
            raise BadParameter(
                "logprobs" if isinstance(request.prompt, str) else "top_logprobs",
                f"An answer that is not streamed, is stored or has a fallback can hold {actions.LOGPROBS.limit:,} "
                "log-probabilities. Stream it, or lower 'n', 'max_tokens' or the number of alternatives.",
            )


async def _store_shadow_reply(completion_id: str, candidate: Target, shadow: Awaitable[Completion | None]) -> None:
    if (reply := await shadow) and candidate.revision:
        store = database_sync_to_async(stored.store_shadow_reply, thread_sensitive=False)
        await store(completion_id, candidate.revision, reply)
