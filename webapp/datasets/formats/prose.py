"""Text files, as one row per line or per paragraph."""

from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path

from webapp.datasets.formats.base import Progress, Skipped, find_storage_error, normalize_column_name
from webapp.datasets.formats.streams import open_text
from webapp.datasets.formats.tables import Rows

UNITS = ("prompts", "texts", "paragraphs")
MAX_PARAGRAPH = 20_000  # characters; a longer one is cut at a line end


def is_table(path: Path, name: str, expect: Collection[str]) -> bool:
    """Spreadsheets save tab-separated tables as .txt."""
    with open_text(path, name) as text:
        first = next(text.iter_lines(), "")
    return "\t" in first and any(normalize_column_name(cell[:100]) in expect for cell in first.split("\t"))


def read_rows(path: Path, name: str, unit: str, progress: Progress) -> Rows:
    """With no `unit`, a file that keeps setting its lines apart with blank ones is read as paragraphs."""
    with open_text(path, name, progress) as text:
        if not unit and sum(written for written, _ in groupby(map(_has_text, text.read_head().splitlines()))) > 5:
            unit = "paragraphs"
        for number, chunk in _iter_chunks(text.iter_lines(), MAX_PARAGRAPH * (unit == "paragraphs")):
            if reason := find_storage_error(chunk):
                yield Skipped(number, reason)
            else:
                yield number, {"prompt": chunk.strip()} if unit == "prompts" else {"text": chunk}


def _has_text(line: str) -> bool:
    return bool(line.strip())


def _iter_chunks(lines: Iterator[str], max_length: int) -> Iterator[tuple[int, str]]:
    buffer: list[str] = []
    first = size = 0
    for number, line in enumerate(lines, 1):
        if line := line.rstrip():
            first = first if buffer else number
            buffer.append(line)
            size += len(line)
        if buffer and (not line or size > max_length):
            yield first, "\n".join(buffer)
            buffer, size = [], 0
    if buffer:
        yield first, "\n".join(buffer)
