"""Refusing large requests before they are read. Django under ASGI spools a whole body to disk before any view runs."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from django.conf import settings

from webapp.http.error_pages import API_PATHS, build_api_error
from webapp.http.handler import Application
from webapp.runtime.outages import describe_outage


def limit_body_size(application: Application, can_upload: Callable[[dict[str, Any]], Awaitable[bool]]) -> Application:
    """Only a multipart body, in a request whose scope `can_upload` accepts, can pass the limit for text."""

    async def check(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers, limit = dict(scope["headers"]), settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        chunked, length = b"transfer-encoding" in headers, int(headers.get(b"content-length", 0))
        is_multipart = headers.get(b"content-type", b"").startswith(b"multipart/")
        try:
            if is_multipart and (chunked or length > limit) and await can_upload(scope):
                limit = settings.MAX_UPLOAD_BYTES
        except Exception as error:
            if not (message := describe_outage(error)):
                raise
            return await _send_error(scope, send, message, 503)
        if length > limit:
            message = f"That is {length / 2**20:,.0f} MB, and the limit is {limit >> 20:,} MB."
            return await _send_error(scope, send, message, 413)
        await application(scope, _limit_chunked_body(receive, limit) if chunked else receive, send)

    return check


def _limit_chunked_body(receive: Any, limit: int) -> Any:
    """A body of unstated length is cut off when it passes the limit."""
    received = 0

    async def receive_within_limit() -> dict[str, Any]:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        return {"type": "http.disconnect"} if received > limit else message

    return receive_within_limit


async def _send_error(scope: dict[str, Any], send: Any, message: str, status: int) -> None:
    kind, body = b"text/plain", message
    if scope["path"].startswith(API_PATHS):
        kind, body = b"application/json", json.dumps(build_api_error(scope["path"], message, status))
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind)]})
    await send({"type": "http.response.body", "body": body.encode()})
