"""Short notices to every web process, over the channel layer.

Layers drop messages and Redis restarts, so a notice only speeds up what the database shows anyway. One
channel for each process, and not for each socket, keeps sockets open while Redis is away.
"""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any

from channels.layers import InMemoryChannelLayer, get_channel_layer

logger = logging.getLogger(__name__)
GROUP = "web"
REJOIN_SECONDS = 30  # groups expire, and a restarted Redis has forgotten them

_process = secrets.token_hex(8)
_listeners: defaultdict[str, set[Callable[[], None]]] = defaultdict(set)
_tasks: set[asyncio.Task[None]] = set()
_receiver: asyncio.Task[None] | None = None


def start_background_task(coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that is referenced until it ends, and is not tied to the request that happened to start it."""
    task = asyncio.create_task(coroutine, context=Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def subscribe(topic: str, listener: Callable[[], None]) -> None:
    global _receiver
    _listeners[topic].add(listener)
    if _is_shared() and (_receiver is None or _receiver.done()):
        _receiver = start_background_task(_receive())


def unsubscribe(topic: str, listener: Callable[[], None]) -> None:
    _listeners[topic].discard(listener)
    if not _listeners[topic]:
        del _listeners[topic]


def notify(topic: str, *, skip: Callable[[], None] | None = None) -> None:
    _call_listeners(topic, skip)
    if _is_shared():
        start_background_task(_send(topic))


def _call_listeners(topic: str, skip: Callable[[], None] | None = None) -> None:
    for listener in _listeners.get(topic, set()) - {skip}:
        listener()


def _is_shared() -> bool:
    return not isinstance(get_channel_layer(), InMemoryChannelLayer)


async def _send(topic: str) -> None:
    try:
        await get_channel_layer().group_send(GROUP, {"type": "notice", "topic": topic, "from": _process})
    except Exception as error:  # Each layer has errors of its own.
        logger.warning("The channel layer did not take a notice: %s", type(error).__name__)


async def _receive() -> None:
    layer = get_channel_layer()
    channel = await layer.new_channel()
    while True:
        try:
            await layer.group_add(GROUP, channel)
            with suppress(TimeoutError):
                async with asyncio.timeout(REJOIN_SECONDS):
                    while True:
                        notice = await layer.receive(channel)
                        if notice["from"] != _process:
                            _call_listeners(notice["topic"])
        except Exception as error:
            logger.warning("The channel layer is not answering: %s", type(error).__name__)
            await asyncio.sleep(2)
