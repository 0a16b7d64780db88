"""Server-sent events through Django."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from django.http import StreamingHttpResponse

from inference.errors import Refused, Unavailable
from inference.streams import Events
from inference.wire.blocks import BlockWriter
from inference.wire.replies import PING, STREAM_HEADERS, CompletionWriter

StreamWriter = CompletionWriter | BlockWriter
PING_SECONDS = 15.0  # well within the minute after which proxies give up
STALL_SECONDS = 10.0
UNREAD_FRAMES = 256  # besides those in the connection's buffers
_END = b""


class EventStream(StreamingHttpResponse):
    def __init__(self, frames: AsyncGenerator[bytes, None]) -> None:
        super().__init__(frames, headers=STREAM_HEADERS)
        self.frames = frames

    def __aiter__(self) -> AsyncGenerator[bytes, None]:
        """Django closes this when the caller hangs up. Its own wrapper would not pass that on to the model."""
        return self.frames


class Relay:
    """Reads the model on a task of its own, which lets go of the model even while a write to the caller is blocked."""

    def __init__(self, writer: StreamWriter, events: Events) -> None:
        self.started: asyncio.Future[Refused | None] = asyncio.get_running_loop().create_future()
        self._unread: asyncio.Queue[bytes] = asyncio.Queue(UNREAD_FRAMES)
        self.task = asyncio.create_task(self._read_model(writer, events))

    async def iter_frames(self) -> AsyncGenerator[bytes, None]:
        """For the caller. While the model is silent, as it is during a long tool call, there are pings."""
        try:
            if not self.started.done():
                yield PING
            while True:
                try:
                    async with asyncio.timeout(PING_SECONDS):
                        ready = [await self._unread.get()]
                except TimeoutError:
                    ready = [PING]
                yield b"".join(ready := ready + self._drain())
                if ready[-1] == _END:
                    await self.task  # so that Django logs a fault in it
                    return
        finally:
            self.task.cancel()

    async def _read_model(self, writer: StreamWriter, events: Events) -> None:
        try:
            async with aclosing(writer.stream(self._watch_first_event(events))) as frames:
                async for encoded_frame in frames:
                    await self._put(encoded_frame)
            await self._put(_END)
        except Exception as error:
            stalled = f"The answer was not read for {STALL_SECONDS:g} seconds, so it was ended."
            cause = Unavailable(stalled if isinstance(error, TimeoutError) else "The answer failed on the server.")
            self._drain()
            self._unread.put_nowait(writer.encode_error(cause))
            self._unread.put_nowait(_END)
            if not isinstance(error, TimeoutError):
                raise

    async def _watch_first_event(self, events: Events) -> Events:
        refusal = None
        try:
            async with aclosing(events):
                async for event in events:
                    self._start(None)
                    yield event
        except Refused as error:
            refusal = error
            raise
        finally:
            self._start(refusal)

    def _start(self, refusal: Refused | None) -> None:
        if not self.started.done():
            self.started.set_result(refusal)

    async def _put(self, encoded_frame: bytes) -> None:
        if self._unread.full():
            await asyncio.wait_for(self._unread.put(encoded_frame), STALL_SECONDS)
        else:
            self._unread.put_nowait(encoded_frame)

    def _drain(self) -> list[bytes]:
        return [self._unread.get_nowait() for _ in range(self._unread.qsize())]


async def create_stream_response(writer: StreamWriter, events: Events) -> EventStream:
    """Waits a while for the first event, so that an early refusal is raised here and gets its own HTTP status."""
    relay = Relay(writer, events)
    try:
        await asyncio.wait([relay.started], timeout=PING_SECONDS)
        if relay.started.done() and (refusal := relay.started.result()):
            raise refusal
    except BaseException:
        relay.task.cancel()
        raise
    return EventStream(relay.iter_frames())
