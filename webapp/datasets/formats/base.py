"""The limits and the small types that all readers share."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from inference.errors import Refused
from training.records import Record

MIB = 2**20
MAX_BYTES = 2048 * MIB  # of a file, and of what it unpacks to
MAX_WORKBOOK_BYTES = 200 * MIB  # unpacked; a workbook cannot be streamed
# A workbook or Parquet file may unpack to this many times its size, or to SMALL_BYTES if that is more.
MAX_EXPANSION, SMALL_BYTES = 200, 32 * MIB
MAX_WORKBOOK_CELLS = 10_000_000
MAX_ROW_CHARACTERS = 8_000_000
MAX_ROWS = 10_000_000
MAX_SKIPPED = 100_000
MAX_DEPTH = 100
MAX_RESPONSES = 100
SEPARATORS = {"tab": "\t", ",": ",", ";": ";", "|": "|"}
SURROGATE = re.compile("[\ud800-\udfff]")

Fields = dict[str, Any]
Progress = Callable[[float], None]


class Row(NamedTuple):
    number: int
    record: Record


@dataclass(frozen=True, slots=True)
class Skipped:
    row: int
    reason: str


class TrackedRow(Fields):
    """A row that notes which columns are read, so that the import can keep the others."""

    __slots__ = ("used",)

    def __init__(self, fields: Fields, used: set[str] | None = None) -> None:
        super().__init__(fields)
        self.used = set() if used is None else used

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return dict.__getitem__(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.add(name)
        return dict.get(self, name, default)

    def __or__(self, more: Any) -> "TrackedRow":  # type: ignore[override]
        return TrackedRow({**self, **more}, self.used)


class BadRowError(Exception):
    """One row gives no record. The message is the reason that the import reports."""


class UnrecognizedFormatError(Refused):
    """The file is readable, but its columns need a mapping. A page has its own remedy, and shows only `cause`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause


@dataclass(frozen=True)
class ImportOptions:
    """What a file cannot say about itself."""

    mapping: Mapping[str, str] = field(default_factory=dict)  # field -> the column that holds it
    template: str = ""
    style: str = "instruction"  # of a template's records, or "chat"
    source_language: str = ""
    target_language: str = ""
    label_names: Sequence[str] = ()  # what the numbers 0, 1, ... mean, as a template's labels or as winners
    lower_is_better: bool = False
    lines: str = ""  # of a text file: "prompts", "texts" or "paragraphs"
    separator: str = ""  # of a CSV file's cells: a key of SEPARATORS
    decimal: str = ""  # the decimal mark of scores: "." or ","
    unranked: bool = False  # responses side by side carry no preference, whatever other columns there are
    test_set: bool = False  # the records are test cases, which no model is trained on


@lru_cache(maxsize=1024)
def normalize_column_name(header: str) -> str:
    """`Model A `, `model-a` and `MODEL_A` all name the column `model_a`."""
    return re.sub(r"[\W_]+", "_", header.casefold()).strip("_")


def check_size(name: str, size: int, limit: int, verb: str = "is") -> None:
    if size > limit:
        raise Refused(f"{name} {verb} more than the limit of {limit // MIB:,} MiB. Split it into smaller files.")


def check_expansion(path: Path, name: str, unpacked: int, limit: int) -> None:
    """For what has to be in memory at once, so that a small file cannot take much."""
    check_size(name, unpacked, limit, "unpacks to")
    if unpacked > max(MAX_EXPANSION * path.stat().st_size, SMALL_BYTES):
        raise Refused(
            f"{name} unpacks to {unpacked // MIB:,} MiB, more than the limit of {MAX_EXPANSION} times its size. "
            "Save it as CSV or JSON Lines."
        )


def check_count(name: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise Refused(f"{name} has more than the limit of {MAX_ROWS:,} rows or lines. Split it into smaller files.")


def discard_progress(fraction: float) -> None:
    """The `Progress` of a caller that shows none."""


def make_row_length_error(name: str, row: int) -> Refused:
    return Refused(f"Row {row} of {name} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")


def format_value(value: object) -> str:
    """A value from a file, short and on one line, for a message."""
    text = repr(value)
    return text if len(text) <= 40 else text[:39] + "…"


def find_storage_error(value: Any, depth: int = 0) -> str:
    """Why `value` could not be stored or sent on, or "" if it can."""
    if isinstance(value, str):
        if "\0" in value:
            return "holds a NUL character"
        if not value.isascii() and (half := SURROGATE.search(value)):
            return f"holds a lone surrogate (U+{ord(half[0]):X}), which is half of a character"
    elif isinstance(value, (dict, list)):
        if depth > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} levels deep"
        for item in value.values() if isinstance(value, dict) else value:
            if reason := find_storage_error(item, depth + 1):
                return reason
    return ""


def check_storable(number: int, value: Any) -> tuple[int, Any] | Skipped:
    reason = find_storage_error(value)
    return Skipped(number, reason) if reason else (number, value)
