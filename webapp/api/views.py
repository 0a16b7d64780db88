"""The API's routes. What needs pydantic or aiohttp is imported by the first call, and off the event loop."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from functools import cache, partial, wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import orjson
from channels.db import database_sync_to_async
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.views.decorators.csrf import csrf_exempt

from inference.errors import Refused
from inference.owners import OwnerSemaphores
from inference.wire.anthropic import errors as anthropic_errors
from webapp.accounts.access import public
from webapp.accounts.models import User
from webapp.api.handler import run_short_query
from webapp.runtime import engine

if TYPE_CHECKING:
    from webapp.api.callers import Caller

T = TypeVar("T")
View = Callable[..., Coroutine[Any, Any, HttpResponseBase]]
INLINE_BYTES = 16_000  # A smaller body takes less time to parse than a trip to a thread.
# For each key, so that a burst of calls is not ahead of everybody else at the database.
_admission_semaphores = OwnerSemaphores(2)


class MethodNotAllowed(Refused):
    status = 405


class ApiRequest(HttpRequest):
    """The type of a request that `require_api_key` has let through."""

    caller: "Caller"


def require_api_key(method: str) -> Callable[[View], View]:
    """Open a view to an API key, and never to a session: so it needs no CSRF token. The view gets the key's owner."""

    def wrap_view(view: View) -> View:
        @wraps(view)
        async def check_and_call(request: ApiRequest, **arguments: Any) -> HttpResponseBase:
            caller = None
            try:
                key = _extract_key(request)
                async with _admission_semaphores.get_semaphore(key):
                    caller = request.caller = await run_short_query(_admit_caller, key)
                if request.method != method:
                    raise MethodNotAllowed(f"{request.path} takes {method} requests.")
                response = await view(request, caller.user, **arguments)
            except Refused as error:
                response = _build_error_response(request, error)
            if caller:
                response["X-RateLimit-Limit-Requests"] = caller.rate_limit
                response["X-RateLimit-Remaining-Requests"] = caller.remaining_requests
            return response

        return public(csrf_exempt(check_and_call))

    return wrap_view


@require_api_key("GET")
async def models(request: ApiRequest, user: User) -> HttpResponseBase:
    from webapp.api import actions

    return build_json_response({"object": "list", "data": await database_sync_to_async(actions.list_models)(user)})


@require_api_key("GET")
async def model(request: ApiRequest, user: User, name: str) -> HttpResponseBase:
    from webapp.api import actions

    return build_json_response(await database_sync_to_async(actions.describe_model)(name, user))


@require_api_key("POST")
async def chat_completions(request: ApiRequest, user: User) -> HttpResponseBase:
    return await _complete(request, chat=True)


@require_api_key("POST")
async def completions(request: ApiRequest, user: User) -> HttpResponseBase:
    return await _complete(request, chat=False)


@require_api_key("POST")
async def embeddings(request: ApiRequest, user: User) -> HttpResponseBase:
    from inference.wire.embeddings import write
    from webapp.api import actions

    request.caller.check_budget()
    async with actions.PARSING.get_semaphore(str(user.pk)):
        body, query, embedding_model = await database_sync_to_async(actions.prepare_embeddings)(request.body, user)
    samples = math.ceil(len(query.texts) / actions.TEXTS_PER_SAMPLE)
    with actions.SAMPLES.reserve(user, samples), actions.BODY_BYTES.reserve(user, len(request.body)):
        vectors = await engine.get_client().query_async(query)
    actions.record_embedding_usage(embedding_model, request.caller.key_id, vectors.tokens)
    return await asyncio.to_thread(lambda: build_json_response(write(body, vectors)))


async def _complete(request: ApiRequest, *, chat: bool) -> HttpResponseBase:
    from inference.wire import requests
    from webapp.api import exchanges, streaming

    shape = requests.ChatBody if chat else requests.TextBody
    body: requests.CompletionBody = await run_parser(request, partial(requests.read, shape, request.body))
    exchange = await exchanges.start_exchange(request, body, partial(orjson.loads, request.body))
    writer = exchange.writer
    if body.stream:
        return await streaming.create_stream_response(writer, exchange.stream_events())
    completions = await exchange.complete()
    if not writer.with_tokens:
        return build_json_response(writer.build_response(completions))
    return await asyncio.to_thread(lambda: build_json_response(writer.build_response(completions)))


async def run_parser(request: ApiRequest, parse: Callable[[], T]) -> T:
    """Call `parse`, which makes no query. For a large request that is on a thread, in its user's turn."""
    from webapp.api import actions

    if len(request.body) <= INLINE_BYTES:
        return parse()
    async with actions.PARSING.get_semaphore(str(request.caller.user.pk)):
        return await asyncio.to_thread(parse)


def _extract_key(request: HttpRequest) -> str:
    scheme, _, key = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
    return (key if scheme.lower() == "bearer" else request.META.get("HTTP_X_API_KEY", "")).strip()


def _admit_caller(key: str) -> "Caller":
    from webapp.api.callers import admit_caller

    _import_serving_modules()
    return admit_caller(key)


@cache
def _import_serving_modules() -> None:
    for name in "inference.client", "webapp.api.exchanges", "webapp.api.streaming":
        import_module(name)


def _build_error_response(request: HttpRequest, error: Refused) -> HttpResponse:
    from inference.wire import errors

    is_anthropic = request.path.startswith(anthropic_errors.PATH_PREFIX)
    body = anthropic_errors.build_error(str(error), error.status) if is_anthropic else errors.write(error)
    response = build_json_response(body, error.status)
    if error.status == 429:
        response["Retry-After"] = max(1, math.ceil(getattr(error, "retry_after", 1)))
    if error.status == 401:
        response["WWW-Authenticate"] = "Bearer"
    return response


def build_json_response(value: Any, status: int = 200) -> HttpResponse:
    return HttpResponse(orjson.dumps(value), status=status, content_type="application/json")
