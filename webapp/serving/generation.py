"""The one way in which chat, the arena and the API generate: with retrieval, fallback, usage counts and shadowing."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import aclosing
from contextvars import Context
from dataclasses import dataclass

from channels.db import database_sync_to_async
from prometheus_client import Counter

from inference.errors import Refused
from inference.fallback import Reason, stream_with_fallback
from inference.owners import OwnerSemaphores
from inference.passages import Passage
from inference.protocol import Completion, Delta, Generate
from inference.streams import Events, collect, merge
from webapp.catalog.models import LanguageModel
from webapp.http.metrics import REGISTRY
from webapp.runtime import engine
from webapp.serving import usage
from webapp.serving.targets import Target

logger = logging.getLogger(__name__)
CHARACTERS_PER_TOKEN = 4  # for the prompt of an answer that was interrupted before its server counted it
MAX_QUEUED_SHADOWS = 64  # in each web process; further ones are dropped
SHADOW_TIMEOUT_SECONDS = 300
SHADOWS_DROPPED = Counter(
    "whetstone_shadow_dropped", "Shadow requests that found the queue full", ["deployment"], registry=REGISTRY
)
_shadow_semaphores = OwnerSemaphores(4)  # for each deployment
_shadow_tasks: set[asyncio.Task[Completion | None]] = set()


@dataclass
class _Attempt:
    model: LanguageModel
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Generation:
    """One caller's request to a target. `requests` has a `Generate` for each prompt, built with `target.spec`.

    `buffered` says that the caller sends nothing on until the end, so that any failure can still fall back.
    """

    def __init__(
        self,
        target: Target,
        requests: Sequence[Generate],
        *,
        key_id: int | None = None,
        buffered: bool = False,
        is_shadow: bool = False,
    ) -> None:
        self.target = target
        self.requests = list(requests)  # as prepared, once the stream has begun
        self.passages: list[Passage] = []
        self.shadow_task: asyncio.Task[Completion | None] | None = None  # set when the stream has ended
        self._key_id, self._buffered, self._is_shadow = key_id, buffered, is_shadow
        self._attempt = _Attempt(target.model)

    @property
    def model_name(self) -> str:
        """The model that answers. It is final from the first event on."""
        return self._attempt.model.name

    async def stream(self) -> Events:
        """Yield the events of all samples. Closing the generator cancels the work."""
        original_request, started = self.requests[0], time.perf_counter()
        durations: dict[str, float] = {}
        has_failed = False
        try:
            await self._prepare_requests()
            async with aclosing(self._stream_events()) as events:
                async for event in events:
                    if not durations:
                        durations["first_token"] = time.perf_counter() - started
                    yield event
            durations["latency"] = time.perf_counter() - started
        except Exception:
            has_failed = True
            raise
        finally:
            self._record_attempt({"requests": 1, "errors": int(has_failed)}, durations)
        if self.target.shadow:
            self.shadow_task = _start_shadow(self.target.shadow, original_request)

    async def _prepare_requests(self) -> None:
        for index, request in enumerate(self.requests):
            if self.target.needs_retrieval:
                prepared = await database_sync_to_async(self.target.prepare, thread_sensitive=False)(request)
            else:
                prepared = self.target.prepare(request)
            self.requests[index], self.passages = prepared

    def _stream_events(self) -> Events:
        first_request = self.requests[0]
        if first_request.model.fallback is None:
            return self._stream_attempt(first_request)
        return stream_with_fallback(
            self._stream_attempt, first_request, buffered=self._buffered, on_fallback=self._record_fallback
        )

    async def _stream_attempt(self, template: Generate) -> Events:
        """Run every prompt with the model and options of `template`, so that all fall back together. Count tokens."""
        attempt, client = self._attempt, engine.get_client()
        requests = [template, *(template.model_copy(update={"prompt": other.prompt}) for other in self.requests[1:])]
        uncounted: dict[int, int] = {}  # the deltas of each sample whose server has not yet given its counts
        try:
            async with aclosing(merge([client.stream(request) for request in requests], template.n)) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        uncounted[event.index] = uncounted.get(event.index, 0) + 1
                    else:
                        uncounted.pop(event.index, None)
                        attempt.completion_tokens += event.completion_tokens
                        # Another server gets a request for each sample. Our engine reads a prompt once.
                        if template.model.kind == "endpoint" or event.index % template.n == 0:
                            attempt.prompt_tokens += event.prompt_tokens
                    yield event
        finally:
            if uncounted:
                attempt.completion_tokens += sum(uncounted.values())
                attempt.prompt_tokens = attempt.prompt_tokens or sum(map(_estimate_prompt_tokens, requests))

    def _record_fallback(self, reason: Reason) -> None:
        assert self.target.fallback is not None
        self._record_attempt({"fallbacks": 1, "covered_errors": int(reason != "confidence")}, {})
        self._attempt = _Attempt(self.target.fallback)

    def _record_attempt(self, outcome: dict[str, float], durations: dict[str, float]) -> None:
        target, attempt = self.target, self._attempt
        key = usage.UsageKey(
            deployment=target.name if target.revision else "",
            revision=target.revision.number if target.revision else 0,
            rollout=target.rollout,
            model=attempt.model.name,
            key_id=self._key_id or 0,
            shadow=self._is_shadow,
        )
        tokens = {"prompt_tokens": attempt.prompt_tokens, "completion_tokens": attempt.completion_tokens}
        usage.record_usage(key, outcome | tokens | {"cost": attempt.model.compute_cost(**tokens)}, durations)


def _estimate_prompt_tokens(request: Generate) -> int:
    texts = [request.prompt] if isinstance(request.prompt, str) else [turn["content"] for turn in request.prompt]
    return sum(map(len, texts)) // CHARACTERS_PER_TOKEN


def _start_shadow(candidate: Target, request: Generate) -> asyncio.Task[Completion | None] | None:
    """Queue a copy of an answered request for the candidate, unless the queue is full."""
    if len(_shadow_tasks) >= MAX_QUEUED_SHADOWS:
        SHADOWS_DROPPED.labels(candidate.name).inc()
        return None
    task = asyncio.create_task(_run_shadow(candidate, request), context=Context())
    _shadow_tasks.add(task)
    task.add_done_callback(_shadow_tasks.discard)
    return task


async def _run_shadow(candidate: Target, request: Generate) -> Completion | None:
    changes = {"model": candidate.spec, "n": 1, "logprobs": None, "priority": "background"}
    generation = Generation(candidate, [request.model_copy(update=changes)], is_shadow=True)
    try:
        async with _shadow_semaphores.get_semaphore(candidate.name), asyncio.timeout(SHADOW_TIMEOUT_SECONDS):
            [completion] = await collect(generation.stream())
    except (Refused, TimeoutError) as error:
        logger.warning("A shadow request to %s failed: %r", candidate.reference, error)
        return None
    return completion
