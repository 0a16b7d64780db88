"""Connections to model servers: a new one for each request or, on a long-lived event loop, a pool."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context
from typing import Any

import aiohttp

KEEPALIVE_SECONDS = 2  # less than servers wait before they close an idle connection
# For each loop that reuses connections: a session for each URL scheme, and the task that closes them.
_pools: dict[asyncio.AbstractEventLoop, tuple[dict[str, aiohttp.ClientSession], asyncio.Task[None]]] = {}


def reuse_connections() -> None:
    """Keep connections open between the requests of the running event loop, until that loop shuts down."""
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        sessions = {scheme: _create_session(scheme) for scheme in ("http", "https")}
        _pools[loop] = sessions, loop.create_task(_close_at_shutdown(loop), context=Context())


@asynccontextmanager
async def send_request(method: str, url: str, options: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
    """`options` are those of `aiohttp.ClientSession.request`. A response that is not read to its end is hung up on."""
    scheme = "https" if url.startswith("https:") else "http"
    if pool := _pools.get(asyncio.get_running_loop()):
        try:
            response = await pool[0][scheme].request(method, url, **options)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            pass  # The server had closed the idle connection, so a new one is tried.
        else:
            async with response:
                yield response
            return
    async with _create_session(scheme) as session, session.request(method, url, **options) as response:
        yield response


def _create_session(scheme: str) -> aiohttp.ClientSession:
    """Only HTTPS goes through the environment's proxy. No cookie is kept, since users share the session."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), trust_env=scheme == "https")


async def _close_at_shutdown(loop: asyncio.AbstractEventLoop) -> None:
    try:
        await loop.create_future()  # A loop cancels its tasks when it shuts down.
    finally:
        sessions, _ = _pools.pop(loop)
        for session in sessions.values():
            await session.close()
