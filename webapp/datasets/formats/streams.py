"""A file as UTF-8 text, gzipped or not, within the size limits."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from inference.errors import Refused
from webapp.datasets.formats import base


class TextStream:
    """Tells `progress` how far into the file the reading is."""

    def __init__(self, name: str, file: TextIO, progress: Callable[[], None]) -> None:
        self.name, self._file, self._progress = name, file, progress

    def read_head(self) -> str:
        """The start of the text, which the next read gives again."""
        text = self._file.read(256 * 1024)
        self._file.seek(0)
        return text

    def read(self, size: int) -> str:
        self._progress()
        return self._file.read(size)

    def iter_lines(self) -> Iterator[str]:
        number, limit = 0, base.MAX_ROW_CHARACTERS
        while line := self._file.readline(limit + 1):
            number += 1
            if len(line) > limit:
                raise base.make_row_length_error(self.name, number)
            if number % 256 == 0:
                base.check_count(self.name, number)
                self._progress()
            yield line


@contextmanager
def open_text(path: Path, name: str, progress: base.Progress = base.discard_progress) -> Iterator[TextStream]:
    stat = path.stat()
    try:
        with path.open("rb") as raw:
            packed = raw.peek(2)[:2] == b"\x1f\x8b"
            if packed:
                _check_unpacked_size(path, name, (stat.st_mtime_ns, stat.st_size))
            binary = gzip.GzipFile(fileobj=raw) if packed else raw
            # Lone surrogates are let through so that they are reported with their row.
            with io.TextIOWrapper(binary, "utf-8-sig", "surrogatepass", newline="") as file:
                yield TextStream(name, file, lambda: progress(raw.tell() / stat.st_size))
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 25) : error.start + 10].decode(errors="replace")
        raise Refused(f"{name} is not UTF-8 text, near {base.format_value(near)}. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise Refused(f"{name} is a damaged or incomplete gzip file.") from None


@lru_cache(maxsize=32)
def _check_unpacked_size(path: Path, name: str, state: tuple[int, int]) -> None:
    """Unpacking is many times faster than parsing, so a file that is too large is refused before the work starts."""
    size = 0
    with gzip.open(path) as archive:
        while chunk := archive.read(base.MIB):
            size += len(chunk)
            base.check_size(name, size, base.MAX_BYTES, "unpacks to")
