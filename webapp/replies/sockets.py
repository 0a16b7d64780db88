"""The socket on which a page follows and stops replies. static/replies/socket.js is its other end.

A request is `{"do": NAME, "id": N, ...}`. The method `on_NAME` answers it, as `{"id": N, ...}` or with an `error`.
A followed reply arrives as `{"reply": PK, "n": 0, 1, ..., "patches": [...]}`; the last frame adds an `ending`.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

import orjson
from channels.consumer import get_handler_name
from channels.generic.websocket import AsyncWebsocketConsumer
from django.db.models import QuerySet

from inference.errors import Busy, NotFound, Refused
from inference.messages import Message, make_assistant_message
from webapp.replies import writing
from webapp.replies.database import run_in_database_thread
from webapp.replies.rows import Reply
from webapp.runtime.outages import describe_outage

logger = logging.getLogger(__name__)
FRAME_SECONDS = 0.08
MAX_FRAMES_PER_SECOND = 600  # for the whole process: under load, each frame carries more text
MAX_FOLLOWED_REPLIES = 32
INLINE_CHARACTERS = 2_000  # more is rendered on a thread, where it cannot hold up the event loop

Request = dict[str, Any]


def get_integer(request: Request, name: str) -> int:
    value = request.get(name)
    if type(value) is not int or not 0 <= value < 2**63:
        raise Refused(f"The request needs a number for {name}.")
    return value


async def _render_patches(characters: int, render: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
    return render(*arguments) if characters <= INLINE_CHARACTERS else await asyncio.to_thread(render, *arguments)


class ReplyConsumer(AsyncWebsocketConsumer):
    """Set `model` and write `get_visible_replies`.

    Frames hold the text, the status and the error, and nothing else of the row.
    """

    channel_layer_alias = ""  # see `notifications`
    model: type[Reply]
    slow_requests: tuple[str, ...] = ()  # answered in the background, and cancelled when the socket closes
    _relays: ClassVar[set[asyncio.Task[None]]] = set()

    def __init__(self) -> None:
        super().__init__()
        self.allowed: set[int] = set()  # replies known to be this person's
        self._following: dict[int, asyncio.Task[None]] = {}
        self._request_tasks: set[asyncio.Task[None]] = set()

    def get_visible_replies(self) -> QuerySet[Any]:
        """The replies that `self.scope["user"]` may follow and stop."""
        raise NotImplementedError

    async def should_show_reasoning(self, pk: int) -> bool:
        return True

    def serialize_final_state(self, row: Any) -> dict[str, Any]:
        """What the last frame says of a reply. It runs on a database thread."""
        return {"status": row.status, "error": row.error}

    async def dispatch(self, message: dict[str, Any]) -> None:
        """Channels would first queue on the thread that all synchronous code shares, where one slow call stalls all."""
        await getattr(self, get_handler_name(message))(message)

    async def disconnect(self, code: int) -> None:
        """A server that shuts down closes its sockets first, so saving here keeps every word that a page has shown."""
        for task in *self._following.values(), *self._request_tasks:
            task.cancel()
        if live_replies := [reply for pk in self._following if (reply := writing.find(self.model, pk))]:
            await writing.save_now(live_replies)

    async def send_json(self, frame: dict[str, Any]) -> None:
        with suppress(RuntimeError, OSError):  # The socket has closed, and `disconnect` is on its way.
            await self.base_send({"type": "websocket.send", "text": orjson.dumps(frame).decode()})

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        request: Any = None
        with suppress(orjson.JSONDecodeError):
            request = orjson.loads(text_data or "")
        request = request if isinstance(request, dict) else {}
        if request.get("do") in self.slow_requests:
            self._request_tasks.add(task := asyncio.create_task(self._handle_request(request)))
            task.add_done_callback(self._request_tasks.discard)
        else:
            await self._handle_request(request)

    async def _handle_request(self, request: Request) -> None:
        try:
            if not (handler := getattr(self, f"on_{request.get('do')}", None)):
                raise Refused("That request is not valid. Reload the page.")
            response = await handler(request)
        except Refused as error:
            response = {"error": str(error), "code": error.code}
        except Exception as error:
            logger.exception("A request on a socket failed.")
            response = {"error": describe_outage(error) or writing.SERVER_ERROR_MESSAGE}
        if response is not None:
            await self.send_json({"id": request["id"] if type(request.get("id")) is int else None} | response)

    async def on_ping(self, request: Request) -> dict[str, Any]:
        return {}

    async def on_stop(self, request: Request) -> dict[str, Any]:
        await writing.stop(self.model, await self._authorize_reply(request))
        return {}

    async def on_follow(self, request: Request) -> None:
        """Always from the start of the text, which is how a gap or a new connection is mended."""
        pk = await self._authorize_reply(request)
        include_reasoning = await self.should_show_reasoning(pk)
        await self.on_unfollow(request)
        self._following = {pk: task for pk, task in self._following.items() if not task.done()}
        if len(self._following) >= MAX_FOLLOWED_REPLIES:
            raise Busy(f"One page can follow {MAX_FOLLOWED_REPLIES} replies at once.")
        task = self._following[pk] = asyncio.create_task(self._relay(pk, include_reasoning))
        self._relays.add(task)
        task.add_done_callback(self._relays.discard)

    async def on_unfollow(self, request: Request) -> None:
        if task := self._following.pop(get_integer(request, "reply"), None):
            task.cancel()

    async def _authorize_reply(self, request: Request) -> int:
        pk = get_integer(request, "reply")
        if pk not in self.allowed and not await run_in_database_thread(
            lambda: self.get_visible_replies().filter(pk=pk).exists()
        ):
            raise NotFound("There is no such reply.")
        return pk

    async def _relay(self, pk: int, include_reasoning: bool) -> None:
        """From memory while this process writes the reply, and otherwise from its row."""
        from webapp.replies.markdown.incremental import IncrementalRenderer  # slow to import

        renderer, count, size = IncrementalRenderer(), 0, 0
        while True:
            if live := writing.find(self.model, pk):
                if live.size <= size:
                    live.changed.clear()
                    await live.changed.wait()
                    continue
                message, ending, size = make_assistant_message(live.text, live.reasoning), None, live.size
                pause = max(FRAME_SECONDS, len(self._relays) / MAX_FRAMES_PER_SECOND)
            else:
                (message, ending), pause = await self._read(pk), writing.SAVE_SECONDS / 2
            text, reasoning = message["content"], message.get("reasoning_content", "") if include_reasoning else ""
            if ending:
                full_message = make_assistant_message(text, reasoning, message.get("tool_calls", ()))
                patches = await _render_patches(len(text) + len(reasoning), renderer.finish, full_message)
                return await self.send_json({"reply": pk, "n": count, "patches": patches, "ending": ending})
            if patches := await _render_patches(
                renderer.estimate_cost(text, reasoning), renderer.update, text, reasoning
            ):
                await self.send_json({"reply": pk, "n": count, "patches": patches})
                count += 1
            await asyncio.sleep(pause)

    async def _read(self, pk: int) -> tuple[Message, dict[str, Any] | None]:
        def read() -> tuple[Message, dict[str, Any] | None]:
            for row in self.get_visible_replies().filter(pk=pk):
                return row.message, None if row.is_writing else self.serialize_final_state(row)
            return make_assistant_message(""), {"status": "deleted", "error": "This reply was deleted."}

        try:
            return await run_in_database_thread(read)
        except Exception as error:
            if not describe_outage(error):
                raise
            return make_assistant_message(""), None
