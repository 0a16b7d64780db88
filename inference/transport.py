"""HTTP to one model server, with every failure turned into a refusal that says what happened.

It uses aiohttp because a streamed token costs several times less there than in httpx.
"""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
import orjson

from inference import connections
from inference.errors import Busy, ContextFull, Refused, Unavailable
from inference.streams import Events
from inference.wire import errors
from inference.wire.errors import Filtered
from inference.wire.replies import ChunkReader

CONNECT_TIMEOUT_SECONDS = 10
MIN_RETRY_SECONDS = 0.25
END_TIMEOUT_SECONDS = 0.005
TRANSIENT_STATUSES = (500, 502, 503, 504, 529)  # 529 is Anthropic's "overloaded"
MAX_EVENT_BYTES = 256 * 2**20
_FILTERED = re.compile(rb'"(content_filter|content_policy_violation|invalid_prompt)"')  # OpenAI's and Azure's codes


class Unreachable(Unavailable):
    """The server has not begun to answer, so another one may be asked."""


class RateLimited(Busy):
    """The server has said when to try again."""

    retry_after = 0.0  # seconds


class ServerError(Unavailable):
    """An external server failed with a status that usually passes, so the same request may be sent again."""


@dataclass(frozen=True)
class Server:
    url: str  # up to and including /v1
    key: str = field(repr=False)
    title: str  # how messages name it: "The engine"
    read_timeout: float  # seconds of silence after which it counts as gone
    is_external: bool = False  # its errors are quoted, where the engine's are already written for our users

    async def request_json(self, path: str, body: Any = None) -> Any:
        async with self._open(path, None if body is None else orjson.dumps(body)) as response:
            raw = await response.read()
        try:
            return orjson.loads(raw)
        except orjson.JSONDecodeError:
            raise self._make_format_error() from None

    async def post(self, path: str, body: Any) -> None:
        """For a route whose answer is only its status."""
        async with self._open(path, orjson.dumps(body)):
            pass

    async def stream_data(self, path: str, body: bytes) -> AsyncGenerator[bytes, None]:
        """The data of each server-sent event. Closing the generator hangs up, which is how work is cancelled."""
        async with aclosing(self.stream_batches(path, body)) as batches:
            async for batch in batches:
                for data in batch:
                    yield data

    async def stream_batches(self, path: str, body: bytes) -> AsyncGenerator[list[bytes], None]:
        """As `data`, with the events that have arrived together in one list."""
        async with self._open(path, body) as response:
            if response.content_type != "text/event-stream":
                raise self._make_format_error()
            pending = bytearray()
            while received := await response.content.readany():
                *lines, remainder = received.split(b"\n")
                if lines and pending:
                    lines[0] = bytes(pending) + lines[0]
                    pending.clear()
                pending += remainder
                if len(pending) > MAX_EVENT_BYTES:
                    raise self._make_format_error()
                yield [data for line in lines if line.startswith(b"data:") and (data := line[5:].strip())]

    async def stream_events(self, path: str, body: dict[str, Any]) -> Events:
        reader = ChunkReader(body.get("n", 1))
        async with aclosing(self.stream_data(path, orjson.dumps(body))) as stream:
            async for data in stream:
                if data == b"[DONE]":
                    reader.done = True
                    await _wait_for_end(stream)
                    break
                for event in self._read(reader, data):
                    yield event
        for event in self._read(reader, None):
            yield event

    def _read(self, reader: ChunkReader, data: bytes | None) -> list[Any]:
        try:
            return reader.finalize() if data is None else reader.read(orjson.loads(data))
        except Refused as error:
            filtered = _FILTERED.search(data or b"")
            raise self._wrap_error(Filtered("Its content filter ended the answer.") if filtered else error) from None
        except (ValueError, TypeError, LookupError, AttributeError):
            raise self._make_format_error() from None

    @asynccontextmanager
    async def _open(self, path: str, body: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self.key:
            if not (self.key.isascii() and self.key.isprintable()):
                raise Refused(f"{self.title} has a key with characters that HTTP cannot carry.")
            headers["Authorization"] = f"Bearer {self.key}"
        timeout = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS, sock_read=self.read_timeout)
        options = {"data": body, "headers": headers, "timeout": timeout, "allow_redirects": False}
        answered = False
        try:
            async with connections.send_request(
                "GET" if body is None else "POST", self.url + path, options
            ) as response:
                answered = True
                if response.status != 200:
                    raise self._parse_error(response, await response.content.read(65536))
                yield response
        # aiohttp's errors carry the request's headers, and so the key: none is kept as a cause.
        except aiohttp.SocketTimeoutError:
            raise Unavailable(f"{self.title} sent nothing for {self.read_timeout:g} seconds.") from None
        except aiohttp.ClientSSLError:
            raise Unreachable(f"{self.title} cannot be reached: no trusted TLS connection could be made.") from None
        except (aiohttp.ClientError, OSError, UnicodeError):
            if answered:
                raise Unavailable(f"{self.title} broke off its answer.") from None
            raise Unreachable(f"{self.title} cannot be reached. Check that it is running, then try again.") from None

    def _parse_error(self, response: aiohttp.ClientResponse, raw: bytes) -> Refused:
        status = response.status
        if status == 401 or (status == 403 and not self.is_external):
            credential = "API key" if self.is_external else "shared secret"
            return Unavailable(f"{self.title} does not accept the {credential}.")
        if status in (502, 503, 504) and not self.is_external:
            return Unreachable(f"{self.title} cannot be reached (HTTP status {status}).")
        try:
            body = orjson.loads(raw)
        except orjson.JSONDecodeError:
            body = None
        error = errors.read(body, status)
        if status in (429, 503, 529) and (seconds := _parse_retry_after(response.headers)) is not None:
            limited = RateLimited(str(self._wrap_error(Busy(str(error)))))
            limited.retry_after = seconds
            return limited
        if status in (400, 403) and _FILTERED.search(raw):
            error = Filtered(str(error))
        elif status == 403:  # The key is valid, but lacks this model, region or quota.
            error = Unavailable(f"Access is forbidden. {error}")
        elif self.is_external and status == 413:
            error = ContextFull(str(error))
        elif self.is_external and status in TRANSIENT_STATUSES and isinstance(error, Unavailable):
            error = ServerError(str(error))
        return self._wrap_error(error)

    def _wrap_error(self, error: Refused) -> Refused:
        if not self.is_external:
            return error
        message = str(error).replace(self.key, "[key]") if self.key else str(error)
        verb = "is busy, so try again shortly" if isinstance(error, Busy) else "could not answer"
        return type(error)(f"{self.title} {verb}: {message[:400]}")

    def _make_format_error(self) -> Unavailable:
        return Unavailable(f"{self.title} sent an answer that is not in OpenAI's format.")


async def _wait_for_end(stream: AsyncGenerator[bytes, None]) -> None:
    """Wait briefly for the end of a response whose last event has come, since only then is its connection reusable."""
    with suppress(TimeoutError, Unavailable):
        async with asyncio.timeout(END_TIMEOUT_SECONDS):
            await anext(stream, None)


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """The header holds seconds or a date."""
    header = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(MIN_RETRY_SECONDS, float(header))
    with suppress(ValueError):
        return max(MIN_RETRY_SECONDS, parsedate_to_datetime(header).timestamp() - time.time())
    return None
