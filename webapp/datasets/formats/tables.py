"""The rows of a JSON, JSON Lines, CSV, TSV, xlsx or Parquet file. Text files may be gzipped."""

from collections.abc import Collection, Generator
from contextlib import ExitStack
from itertools import chain, islice, starmap
from pathlib import Path, PurePath
from typing import Any

from inference.errors import NotFound, Refused
from webapp.datasets.formats import base, delimited, headers, json_files, parquet, workbook
from webapp.datasets.formats.base import Fields, Progress, Skipped, normalize_column_name
from webapp.datasets.formats.streams import open_text

SUFFIXES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "delimited"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    ".xlsx": "workbook",
    ".parquet": "parquet",
}

Rows = Generator[tuple[int, Fields] | Skipped, None, None]


def get_suffix(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def detect_container(path: Path, name: str) -> str:
    """How the file is laid out, after checking that it is there and within the size limit."""
    if path.exists() and not path.is_file():
        raise Refused(f"{path} is not a file. Directories and pipes cannot be read.")
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise NotFound(f"Cannot read {path}: {error.strerror}.") from None
    if not magic:
        raise Refused(f"{name} is empty.")
    base.check_size(name, path.stat().st_size, base.MAX_BYTES)
    if layout := {b"PK\x03\x04": "workbook", b"PAR1": "parquet"}.get(magic) or SUFFIXES.get(get_suffix(name)):
        return layout
    with open_text(path, name) as text:
        return "json" if text.read_head().lstrip().startswith(("{", "[")) else "delimited"


def read_cells(
    path: Path | str,
    expect: Collection[str] = (),
    *,
    name: str = "",
    separator: str = "",
    progress: Progress = base.discard_progress,
) -> delimited.Cells:
    """The non-empty rows of a CSV, TSV or xlsx file, header or not. Every cell is text, as it was typed."""
    path = Path(path)
    name = name or path.name
    with ExitStack() as opened:
        if detect_container(path, name) == "workbook":
            table = workbook.read_cells(path, name, expect, progress)
        else:
            table = delimited.read_cells(opened.enter_context(open_text(path, name, progress)), expect, separator)
        yield from (row for row in table if any(map(str.strip, row[1])))


def read_rows(
    path: Path | str,
    expect: Collection[str] = (),
    *,
    name: str = "",
    separator: str = "",
    progress: Progress = base.discard_progress,
) -> Rows:
    """(row number, fields) or `Skipped` for each non-empty row, with field names as `normalize_column_name` spells
    them.

    `expect` lists names that the caller knows, which tell a header from a title. `name` stands for the file's name,
    in messages and for its suffix.
    """
    path = Path(path)
    name = name or path.name
    layout = detect_container(path, name)
    items: json_files.Values
    if layout == "parquet":
        items = starmap(base.check_storable, parquet.read_rows(path, name, progress))
    elif layout == "json":
        items = _read_json(path, name, progress)
    else:
        items = _apply_header(read_cells(path, expect, name=name, separator=separator, progress=progress), expect, name)
    for item in items:
        yield item if isinstance(item, Skipped) else _to_fields(*item)


def _read_json(path: Path, name: str, progress: Progress) -> json_files.Values:
    with open_text(path, name, progress) as text:
        yield from json_files.read_values(text, named_lines=get_suffix(name) != ".json")


def _apply_header(table: delimited.Cells, expect: Collection[str], name: str) -> json_files.Values:
    top = list(islice(table, headers.SEARCHED_ROWS))
    if not top:
        return
    position = headers.find_header([row for _, row in top], expect).position
    header = top[position][1]
    names: list[str] = []
    for index, cell in enumerate(header, 1):
        column = normalize_column_name(cell)
        if column in names and column in expect:
            raise Refused(f"{name} has two columns named {column}. Rename or remove one.")
        names.append(column if column and column not in names else f"column_{index}")
    width = max(index for index, cell in enumerate(header, 1) if cell.strip())
    del names[width:]
    for number, row in chain(top[position + 1 :], table):
        if len(row) > len(header) and any(map(str.strip, row[width:])):
            yield Skipped(number, f"has more cells than the header's {width}; is a separator not in quotes?")
        elif row == header and width > 1:
            yield Skipped(number, "repeats the header")
        else:
            yield base.check_storable(number, dict(zip(names, row + [""] * (width - len(row)), strict=False)))


def _to_fields(number: int, value: Any) -> tuple[int, Fields] | Skipped:
    if isinstance(value, dict):
        return number, {normalize_column_name(key): item for key, item in value.items()}
    if isinstance(value, str):
        return number, {"prompt": value}
    if isinstance(value, list):
        return number, {"messages": value}
    return Skipped(number, f"is {base.format_value(value)}, not an object with fields")
