"""A short path for generation requests, which uses no session and so needs no middleware and no thread of its own."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from channels.db import database_sync_to_async
from django.core.exceptions import DisallowedHost, RequestAborted
from django.http import HttpRequest, HttpResponseBase
from django.middleware.security import SecurityMiddleware
from django.urls import resolve

from webapp.http import error_pages
from webapp.http.handler import OneThreadHandler
from webapp.http.middleware import ResponsePolicy
from webapp.storage.pool import release_connection

logger = logging.getLogger(__name__)
T = TypeVar("T")
# Of async views with `require_api_key`, for POST.
DIRECT_PATHS = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}
_is_direct: ContextVar[bool] = ContextVar("is_direct", default=False)
_resolve_path = cache(resolve)


class ApiHandler(OneThreadHandler):
    """Calls the views of DIRECT_PATHS on the event loop, with the same checks and headers as any other view."""

    def __init__(self) -> None:
        super().__init__()
        self._security = SecurityMiddleware(self.get_response)
        self._policy = ResponsePolicy(self.get_response)

    async def handle(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["method"] != "POST" or scope["path"] not in DIRECT_PATHS:
            await super().handle(scope, receive, send)
            return
        from inference.connections import reuse_connections  # It imports aiohttp, which start-up does without.

        with suppress(RequestAborted), await self.read_body(receive) as body_file:
            request, error_response = self.create_request(scope, body_file)
            if request is None:
                return await self.send_response(error_response, send)
            _is_direct.set(True)
            reuse_connections()
            responding = asyncio.create_task(self._respond(request, send))
            listening = asyncio.create_task(receive())  # The only message that can follow the body is a disconnect.
            listening.add_done_callback(lambda _: responding.cancel())
            try:
                await asyncio.wait([responding])
            finally:
                listening.cancel()
            if not responding.cancelled():
                responding.result()

    async def _respond(self, request: HttpRequest, send: Any) -> None:
        response: Any = await self._call_view(request)
        response = self._policy.process_response(request, response)
        response = self._security.process_response(request, response)
        await self.send_response(response, send)

    async def _call_view(self, request: HttpRequest) -> HttpResponseBase:
        request.resolver_match = _resolve_path(request.path_info)
        try:
            redirect = self._policy.process_request(request) or self._security.process_request(request)
            return redirect or await request.resolver_match.func(request)
        except DisallowedHost as error:
            return error_pages.handle_bad_request(request, error)
        except Exception as error:
            if response := error_pages.render_expected_error(request, error):
                return response
            logger.exception("%s failed", request.path)
            return error_pages.handle_server_error(request)


async def run_short_query(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, which queries the database briefly, off the event loop. It holds no connection afterwards."""
    if not _is_direct.get():
        return await database_sync_to_async(function)(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_get_executor(), _call_and_release, function, arguments)


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(8, "api")


def _call_and_release(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    try:
        return function(*arguments)
    finally:
        release_connection()
