"""The one way to reach a model, on our engines or on any OpenAI-compatible server."""

import asyncio
import hashlib
import os
import random
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any, Literal, TypeVar, cast, overload

from inference import endpoint
from inference.encoder.queries import Embed
from inference.errors import Busy, Refused, Unavailable, Unsupported
from inference.fallback import stream_with_fallback
from inference.messages import prepend_system_prompt
from inference.protocol import Completion, Describe, Generate, ModelSpec, Query, Reply
from inference.streams import Events, collect
from inference.transport import Server, Unreachable
from inference.wire import embeddings, queries, requests

T = TypeVar("T")
ENGINE_TIMEOUT_SECONDS = 120.0  # an engine at work sends a ping every few seconds, however slow the model
STATUS_TIMEOUT_SECONDS = 3.0
ENGINE_COOLDOWN_SECONDS = 15.0
BUSY_RETRY_SECONDS = (1, 2, 4, 8, 16, 30)
# Samples in flight for one `complete_many`. The engine queues what does not fit in a batch; other servers may not.
MAX_CONCURRENT_SAMPLES = {"background": 256, "chat": 64, "endpoint": 16}


class Client:
    """Safe to share between threads and event loops. The blocking methods run on a background loop."""

    def __init__(self, urls: Sequence[str], secret: str) -> None:
        self.engines = {
            url: Server(url.rstrip("/") + "/v1", secret, "The engine", ENGINE_TIMEOUT_SECONDS) for url in urls
        }
        self._cooldown_until: dict[str, float] = {}

    def stream(self, request: Generate) -> Events:
        """Return the events of `request`. Closing the generator cancels the work."""
        if request.model.fallback:
            return stream_with_fallback(self.stream, request)
        request = _apply_model_settings(request)
        if request.model.kind == "endpoint":
            return endpoint.stream(request)
        path, body = requests.write(request)
        return self._stream_from_engine(request.model, lambda engine: engine.stream_events(path, body))

    def complete(self, request: Generate) -> list[Completion]:
        return _run_coroutine(collect(self.stream(request)))

    @overload
    def complete_many(self, requests: Iterable[Generate]) -> Generator[list[Completion], None, None]: ...

    @overload
    def complete_many(
        self, requests: Iterable[Generate], *, return_refusals: Literal[True]
    ) -> Generator[list[Completion] | Refused, None, None]: ...

    def complete_many(
        self, requests: Iterable[Generate], *, return_refusals: bool = False
    ) -> Generator[list[Completion] | Refused, None, None]:
        """The completions of each request, in order, with as many in flight as the model's server takes.

        `requests` is read lazily, on the caller's thread. A request that finds its server busy is sent again. Any other
        refusal is raised in its turn or, with `return_refusals`, takes the place of that request's completions.
        Closing the generator cancels what is in flight.
        """
        semaphores: dict[tuple[str, ...], _SampleSemaphore] = {}

        async def run(request: Generate) -> list[Completion] | Refused:
            semaphore = semaphores.setdefault(request.model.base, _SampleSemaphore(_get_sample_limit(request)))
            try:
                async with semaphore.acquire(request.n):
                    return await self._complete_with_retries(request)
            except Refused as error:
                if return_refusals:
                    return error
                raise

        # Looking ahead keeps the batch full while the oldest request writes a long answer.
        pending: deque[Future[list[Completion] | Refused]] = deque()
        try:
            for request in requests:
                pending.append(_submit_coroutine(run(request)))
                while pending and (len(pending) * request.n >= 4 * _get_sample_limit(request) or pending[0].done()):
                    yield pending[0].result()
                    pending.popleft()
            while pending:
                yield pending[0].result()
                pending.popleft()
        finally:
            for future in reversed(pending):
                future.cancel()

    async def _complete_with_retries(self, request: Generate) -> list[Completion]:
        for seconds in BUSY_RETRY_SECONDS:
            with suppress(Busy):
                return await collect(self.stream(request))
            await asyncio.sleep(seconds * random.uniform(0.5, 1.5))
        return await collect(self.stream(request))

    def query(self, query: Query[Reply]) -> Reply:
        return _run_coroutine(self.query_async(query))

    async def query_async(self, query: Query[Reply]) -> Reply:
        model = query.model
        if model.kind == "endpoint":
            if isinstance(query, Describe):
                return cast(Reply, await endpoint.describe(model))
            if isinstance(query, Embed):
                payload = {"model": model.remote_name or model.name, "input": query.texts}
                answer = await endpoint.get_server(model).request_json(embeddings.PATH, payload)
                return cast(Reply, embeddings.read(answer, len(query.texts)))
            raise Unsupported(f"{model.name} runs on another server, which writes text but cannot {query.name} it.")
        path, body = f"/queries/{query.name}", query.model_dump_json(exclude={"model": {"fallback"}}).encode()
        async with aclosing(self._stream_from_engine(model, lambda engine: engine.stream_data(path, body))) as answers:
            async for data in answers:
                return queries.read_reply(query, data)
        raise Unavailable("The engine broke off its answer.")

    def get_status(self) -> list[dict[str, Any]]:
        """Return each engine's `url` and `error` and, if that is empty, the result of `ModelCache.get_status`."""
        return _run_coroutine(self._call_all_engines("/status", None, STATUS_TIMEOUT_SECONDS))

    def release(self, requested_bytes: int | None = None) -> int:
        """Make each engine unload idle models until it has freed `requested_bytes`, or all. Return the bytes freed."""
        answers = _run_coroutine(self._call_all_engines("/release", {"bytes": requested_bytes}, ENGINE_TIMEOUT_SECONDS))
        return sum(answer.get("freed_bytes", 0) for answer in answers)

    async def _call_all_engines(self, path: str, body: Any, seconds: float) -> list[dict[str, Any]]:
        async def call_engine(url: str) -> dict[str, Any]:
            try:
                return {"url": url, "error": ""} | await replace(self.engines[url], read_timeout=seconds).request_json(
                    path, body
                )
            except Refused as error:
                return {"url": url, "error": str(error)}

        return await asyncio.gather(*map(call_engine, self.engines))

    def rank_engines(self, model: ModelSpec) -> list[str]:
        """Return the engine URLs, best first. Rendezvous hashing maps a base model and its adapters to one engine."""
        now = time.monotonic()

        def get_sort_key(url: str) -> tuple[bool, bytes]:
            return self._cooldown_until.get(url, 0) > now, hashlib.sha256(repr((url, model.base)).encode()).digest()

        return sorted(self.engines, key=get_sort_key)

    async def _stream_from_engine(
        self, model: ModelSpec, call: Callable[[Server], AsyncGenerator[T, None]]
    ) -> AsyncGenerator[T, None]:
        failure = Unavailable("No engine is configured.")
        for url in self.rank_engines(model):
            try:
                async with aclosing(call(self.engines[url])) as items:
                    async for item in items:
                        yield item
                return
            except Unreachable as error:
                self._cooldown_until[url] = time.monotonic() + ENGINE_COOLDOWN_SECONDS
                failure = error
        raise failure


def _apply_model_settings(request: Generate) -> Generate:
    """Return `request` with its model's system prompt and request defaults, where it has none of its own."""
    model, sampling = request.model, request.sampling
    changes: dict[str, Any] = {}
    if model.system_prompt and not isinstance(request.prompt, str):
        changes["prompt"] = prepend_system_prompt(request.prompt, model.system_prompt)
    if model.request_defaults:
        values = {
            name: value for name, value in model.request_defaults.items() if name not in sampling.model_fields_set
        }
        values["max_tokens"] = min(sampling.max_tokens, model.request_defaults.get("max_tokens", sampling.max_tokens))
        changes["sampling"] = sampling.model_copy(update=values)
    return request.model_copy(update=changes) if changes else request


def _get_sample_limit(request: Generate) -> int:
    return MAX_CONCURRENT_SAMPLES["endpoint" if request.model.kind == "endpoint" else request.priority]


class _SampleSemaphore:
    """A semaphore of which each request acquires one permit per sample, in the order of arrival."""

    def __init__(self, size: int) -> None:
        self._size, self._permits, self._lock = size, asyncio.Semaphore(size), asyncio.Lock()

    @asynccontextmanager
    async def acquire(self, samples: int) -> AsyncIterator[None]:
        acquired = 0
        try:
            async with self._lock:
                while acquired < min(samples, self._size):
                    await self._permits.acquire()
                    acquired += 1
            yield
        finally:
            for _ in range(acquired):
                self._permits.release()


_loop_lock = threading.Lock()


@cache
def _get_background_loop(process: int) -> asyncio.AbstractEventLoop:
    """Return the event loop of `process`. Each process needs its own, since a thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="inference-client", daemon=True).start()
    return loop


def _submit_coroutine(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _loop_lock:
        return asyncio.run_coroutine_threadsafe(work, _get_background_loop(os.getpid()))


def _run_coroutine(work: Coroutine[Any, Any, T]) -> T:
    future = _submit_coroutine(work)
    try:
        return future.result()
    finally:
        future.cancel()  # so that Ctrl-C reaches the engine
