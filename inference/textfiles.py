"""Reading the plain text files that people hand in."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path

from inference.errors import NotFound, Refused


def read_bytes(path: str | PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except FileNotFoundError:
        raise NotFound(f"There is no file at {path}.") from None
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None


def decode_text(data: bytes, name: str) -> str:
    """UTF-8 as text, without its byte order mark and with every line ending in "\\n". Errors call the data `name`."""
    text = "".join(_decode([data], name))
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def check_text(chunks: Iterable[bytes], name: str) -> None:
    """Refuses what `decode_text` would, with one chunk in memory at a time."""
    for _ in _decode(chunks, name):
        pass


def _decode(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    decoder, lines, previous, blank = codecs.getincrementaldecoder("utf-8-sig")(), 1, b"", True
    for chunk in chain(chunks, [b""]):
        if b"\0" in chunk:
            raise Refused(f"{name} is a binary file, or text in UTF-16. Save it as plain text in UTF-8.")
        lines += previous.count(b"\n") if chunk else 0
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line = lines + (error.object.count(b"\n", 0, error.start) if chunk else previous.count(b"\n"))
            raise Refused(
                f"{name} is a binary file, or its text is not UTF-8 (line {line}). Save it as UTF-8."
            ) from None
        previous, blank = chunk, blank and (not text or text.isspace())
        if text:
            yield text
    if blank:
        raise Refused(f"{name} is empty.")


def read_text(path: str | PathLike[str]) -> str:
    return decode_text(read_bytes(path), str(path))
