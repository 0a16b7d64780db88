"""Downloads in constant memory. Under ASGI, Django reads a plain iterator to its end before it sends anything."""

from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from typing import IO

from asgiref.sync import sync_to_async
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from webapp.storage.pool import release_connection

_CHUNK_BYTES = 2**18


class ChunkedResponse(StreamingHttpResponse):
    """Sends a synchronous iterator as it is produced."""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = iter(self)
        while chunk := await sync_to_async(_read_chunk)(chunks):
            yield chunk


def _read_chunk(chunks: Iterator[bytes]) -> bytes:
    chunk = bytearray()
    for part in chunks:
        chunk += part
        if len(chunk) >= _CHUNK_BYTES:
            break
    release_connection()  # The reader may be slow.
    return bytes(chunk)


def download(chunks: Iterable[bytes | str], filename: str, content_type: str) -> StreamingHttpResponse:
    """`pieces` may query the database as it goes, but must keep no cursor open, as `QuerySet.iterator` does."""
    disposition = content_disposition_header(True, " ".join(filename.split()))
    return ChunkedResponse(chunks, content_type=content_type, headers={"Content-Disposition": disposition})


def download_file(file: IO[bytes], filename: str, content_type: str) -> StreamingHttpResponse:
    """Closes the file afterwards."""

    def iter_chunks() -> Iterator[bytes]:
        with file:
            yield from iter(partial(file.read, _CHUNK_BYTES), b"")

    return download(iter_chunks(), filename, content_type)
