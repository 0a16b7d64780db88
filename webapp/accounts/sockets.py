"""The guard in front of every socket: same origin, signed in, and closed when that stops being true."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from channels.auth import AuthMiddlewareStack
from channels.db import database_sync_to_async
from django.conf import settings
from django.contrib.sessions.models import Session
from django.db import DatabaseError
from django.http.request import split_domain_port, validate_host
from django.utils import timezone

from webapp.accounts.models import User
from webapp.http.handler import Application

SIGNED_OUT = 4401
CHECK_SECONDS = 0.5


@dataclass(eq=False)
class _Socket:
    user: User
    session: str
    receive_raw: Any
    send_raw: Any
    revoked: bool = False

    async def receive(self) -> dict[str, Any]:
        message = await self.receive_raw()
        return {"type": "websocket.disconnect", "code": SIGNED_OUT} if self.revoked else message

    async def send(self, message: dict[str, Any]) -> None:
        if not self.revoked:
            await self.send_raw(message)

    async def revoke(self) -> None:
        self.revoked = True
        with suppress(RuntimeError, OSError):  # It was closing anyway.
            await self.send_raw({"type": "websocket.close", "code": SIGNED_OUT})


class _Guard:
    def __init__(self, application: Application) -> None:
        self.application = application
        self.sockets: set[_Socket] = set()
        self.watcher: asyncio.Task[None] | None = None

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if not (_is_same_origin(scope) and scope["user"].is_authenticated):
            await receive()
            await send({"type": "websocket.close", "code": SIGNED_OUT})
            return
        socket = _Socket(scope["user"], scope["session"].session_key, receive, send)
        self.sockets.add(socket)
        self.watcher = self.watcher or asyncio.create_task(self._watch())
        try:
            await self.application(scope, socket.receive, socket.send)
        finally:
            self.sockets.discard(socket)
            if not self.sockets and self.watcher:
                self.watcher.cancel()
                self.watcher = None

    async def _watch(self) -> None:
        """Asks the database, because the change may come from any process and channel layers drop messages."""
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            with suppress(DatabaseError):
                for socket in await _find_expired_sockets([socket for socket in self.sockets if not socket.revoked]):
                    await socket.revoke()


@database_sync_to_async
def _find_expired_sockets(sockets: list[_Socket]) -> list[_Socket]:
    users = User.objects.filter(pk__in={socket.user.pk for socket in sockets}, is_active=True)
    credentials = set(users.values_list("pk", "password", "role"))
    sessions = Session.objects.filter(pk__in={socket.session for socket in sockets}, expire_date__gt=timezone.now())
    live = set(sessions.values_list("pk", flat=True))
    return [s for s in sockets if s.session not in live or (s.user.pk, s.user.password, s.user.role) not in credentials]


def _is_same_origin(scope: dict[str, Any]) -> bool:
    """The port counts too: another application on localhost is another origin, and gets our cookies."""
    headers = dict(scope["headers"])
    origin, host = headers.get(b"origin", b"").decode("latin-1"), headers.get(b"host", b"").decode("latin-1")
    if origin and origin == settings.PUBLIC_URL:
        return True
    return urlsplit(origin).netloc == host and validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS)


def wrap_with_authentication(application: Application) -> Application:
    return AuthMiddlewareStack(_Guard(application))
