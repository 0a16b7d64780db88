"""The engine process: OpenAI's protocol and our queries, over the models in its residency. It knows no database."""

import asyncio
import hmac
import logging
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from typing import Any

import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from inference.backend import caller_disconnected
from inference.errors import Refused, Unavailable, Unsupported
from inference.model_cache import BACKENDS, ModelCache
from inference.owners import OwnerSemaphores
from inference.protocol import Frozen, Generate, ModelSpec, Query
from inference.streams import Events, collect, merge
from inference.wire import errors, queries, replies, requests

log = logging.getLogger(__name__)

PING_SECONDS = 10.0
QUERY_THREADS = 64
QUERIES_PER_OWNER = 8  # at once; more wait their turn
Handler = Callable[[Request], Awaitable[Response]]


class Release(Frozen):
    bytes: int | None = None


class Engine:
    def __init__(self, model_cache: ModelCache) -> None:
        self.model_cache = model_cache
        self.threads = ThreadPoolExecutor(QUERY_THREADS, "query")  # apart from the threads that load models
        self.query_semaphores = OwnerSemaphores(QUERIES_PER_OWNER)

    async def handle_chat(self, request: Request) -> Response:
        return await self._complete(requests.read(requests.ChatBody, await request.body()), request)

    async def handle_text(self, request: Request) -> Response:
        return await self._complete(requests.read(requests.TextBody, await request.body()), request)

    async def handle_query(self, request: Request) -> Response:
        query = requests.read(queries.find_query_class(request.path_params["name"]), await request.body())
        return EngineEventStream(self._stream_query_reply(query))

    async def handle_models(self, request: Request) -> Response:
        names = [model["name"] for model in self.model_cache.get_status()["models"]]
        data = [{"id": name, "object": "model", "created": 0, "owned_by": "whetstone"} for name in names]
        return JSONResponse({"object": "list", "data": data})

    async def handle_status(self, request: Request) -> Response:
        return JSONResponse(self.model_cache.get_status())

    async def handle_release(self, request: Request) -> Response:
        requested_bytes = requests.read(Release, await request.body()).bytes
        return JSONResponse({"freed_bytes": await self.model_cache.release(requested_bytes)})

    async def _complete(self, body: requests.CompletionBody, request: Request) -> Response:
        if body.whetstone is None:
            raise errors.BadParameter("whetstone", "The engine has no catalog: describe the model in 'whetstone'.")
        events = merge([self._generate(generation) for generation in body.build_requests(body.whetstone.model)], body.n)
        writer = replies.CompletionWriter(body)
        if body.stream:
            return EngineEventStream(writer.stream(events))
        completions = await run_while_connected(collect(events), request.receive)
        return Response(orjson.dumps(writer.build_response(completions or [])), media_type="application/json")

    async def _generate(self, request: Generate) -> Events:
        with _translate_errors(request.model):
            async with (
                self.model_cache.acquire(request.model) as backend,
                aclosing(backend.generate(request)) as events,
            ):
                async for event in events:
                    yield event

    async def _stream_query_reply(self, query: Query) -> AsyncGenerator[bytes, None]:
        try:
            with _translate_errors(query.model):
                answer = await self._run_query(query)
        except Refused as error:
            answer = replies.encode_frame(errors.write(error))
        yield answer

    async def _run_query(self, query: Query) -> bytes:
        async with self.query_semaphores.get_semaphore(query.owner), self.model_cache.acquire(query.model) as backend:
            method = getattr(backend, query.name, None)
            if method is None:
                raise Unsupported(f"{query.model.name} is not a kind of model that can answer '{query.name}'.")
            disconnected = threading.Event()

            def run() -> bytes:
                caller_disconnected.set(disconnected)
                return queries.write_reply(query, method(query))

            work = self.threads.submit(run)
            answer = asyncio.wrap_future(work)
            try:
                return await asyncio.shield(answer)
            finally:
                disconnected.set()
                if not work.cancel():  # A thread stops only when it looks, and its model must not be evicted under it.
                    await asyncio.gather(answer, return_exceptions=True)


@contextmanager
def _translate_errors(model: ModelSpec) -> Iterator[None]:
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        log.exception("%s failed", model.name)
        raise Unavailable(f"{model.name} failed in the engine ({type(error).__name__}: {str(error)[:300]})") from error


async def run_while_connected(work: Coroutine[Any, Any, Any], receive: Receive) -> Any:
    """The result of `work`, or None when the caller hangs up first, which cancels it."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, listening = tasks = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        working.cancel()
        await asyncio.wait(tasks)
    return None if working.cancelled() else working.result()


class EngineEventStream(Response):
    """Starts at once and pings while it waits, so that a caller can tell a slow model from a lost engine."""

    def __init__(self, frames: AsyncGenerator[bytes, None]) -> None:
        self.frames = frames
        self.init_headers(replies.STREAM_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def ping() -> None:
            while True:
                await asyncio.sleep(PING_SECONDS)
                await send({"type": "http.response.body", "body": replies.PING, "more_body": True})

        async def relay() -> None:
            pinging = asyncio.create_task(ping())
            try:
                async with aclosing(self.frames):
                    async for frame in self.frames:
                        await send({"type": "http.response.body", "body": frame, "more_body": True})
            finally:
                pinging.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await run_while_connected(relay(), receive)
        await send({"type": "http.response.body", "body": b""})


def create_app(secret: str, memory_budget_bytes: int, backends: Mapping[str, str] = BACKENDS) -> Starlette:
    if not secret:
        raise Refused("The engine needs a secret.")
    engine = Engine(ModelCache(memory_budget_bytes, backends))
    expected = f"Bearer {secret}".encode()

    def route(method: str, path: str, handler: Handler) -> Route:
        async def authenticate_and_handle(request: Request) -> Response:
            try:
                if not hmac.compare_digest(request.headers.get("authorization", "").encode(), expected):
                    raise errors.BadKey("The engine's secret is missing or wrong.")
                return await handler(request)
            except Refused as error:
                return JSONResponse(errors.write(error), error.status)

        return Route("/v1" + path, authenticate_and_handle, methods=[method])

    async def handle_health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    routes = [
        Route("/healthz", handle_health),
        route("POST", requests.CHAT_PATH, engine.handle_chat),
        route("POST", requests.TEXT_PATH, engine.handle_text),
        route("POST", "/queries/{name}", engine.handle_query),
        route("GET", "/models", engine.handle_models),
        route("GET", "/status", engine.handle_status),
        route("POST", "/release", engine.handle_release),
    ]
    return Starlette(routes=routes)


def main(host: str, port: int, secret: str, memory_budget_bytes: int) -> None:
    # The scheduler takes the GIL again after each kernel, and would wait 5 ms each time while a template is rendered.
    sys.setswitchinterval(0.0005)
    app = create_app(secret, memory_budget_bytes)
    uvicorn.run(app, host=host, port=port, log_level="warning", ws="none", timeout_graceful_shutdown=2)
