"""The cells of an Excel workbook, which is measured first since it is loaded whole."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from xml.parsers import expat

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from inference.errors import Refused
from webapp.datasets.formats import base, headers
from webapp.datasets.formats.base import Progress
from webapp.datasets.formats.delimited import Cells

MIN_CELL_BYTES = len('<c t="s"><v>0</v></c>')
CELL_ADDRESS = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]*)([0-9]{1,12})["']""")


def read_cells(path: Path, name: str, expect: Collection[str], progress: Progress) -> Cells:
    """The first visible sheet that has the most expected columns."""

    def count_expected_columns(sheet: Any) -> int:
        return headers.find_header(
            [row for _, row in islice(_read_sheet_cells(sheet), headers.SEARCHED_ROWS)], expect
        ).match_count

    try:
        _measure_workbook(path, name)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            sheets = (workbook.get_sheet_by_name(sheet_name, load_merged_cells=False) for sheet_name in visible)
            best = max((sheet for sheet in sheets if sheet.height), key=count_expected_columns, default=None)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, expat.ExpatError):
        raise Refused(f"{name} is not a readable .xlsx workbook. Unpack a ZIP archive first.") from None
    if best is not None:
        for number, row in _read_sheet_cells(best):
            if number % 1000 == 0:
                progress(number / (best.total_height + 1))
            yield number, row


def _read_sheet_cells(sheet: Any) -> Cells:
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield number, [_format_cell(cell) for cell in row]


def _format_cell(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return str(cell)


def _measure_workbook(path: Path, name: str) -> None:
    """The reader allocates the whole rectangle up to a sheet's last cell, however few cells are in use."""
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
        unpacked = sum(part.file_size for part in parts)
        base.check_expansion(path, name, unpacked, base.MAX_WORKBOOK_BYTES)
        base.check_expansion(path, name, _count_shared_string_bytes(archive), base.MAX_WORKBOOK_BYTES)
        for part in parts:
            rows, columns, tail = 0, 1, b""
            with archive.open(part) as xml:
                while chunk := xml.read(base.MIB):
                    if addresses := CELL_ADDRESS.findall(tail + chunk):
                        letters, digits = map(set, zip(*addresses, strict=True))
                        rows, columns = max(rows, *map(int, digits)), max(columns, *map(_parse_column_number, letters))
                    tail = chunk[-40:]
            if rows * columns > base.MAX_WORKBOOK_CELLS:
                raise Refused(
                    f"A sheet of {name} spans more than the limit of {base.MAX_WORKBOOK_CELLS:,} cells. "
                    "Delete stray cells far from the table, or save it as CSV."
                )


def _parse_column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**index for index, letter in enumerate(letters.upper()[::-1][:5]))


def _count_shared_string_bytes(archive: zipfile.ZipFile) -> int:
    """The length of all cells that refer to a shared string. The reader gives each of them its own copy."""
    parts = [part for part in archive.infolist() if part.filename.lower().endswith(".xml")]
    lengths: list[int] = []
    for part in parts:
        if "sharedstrings" in part.filename.lower():
            lengths += [len(text.encode()) for _, text in _iter_elements(archive, part, "si")]
    max_length = max(lengths, default=0)
    if max_length * sum(part.file_size for part in parts) // MIN_CELL_BYTES <= base.SMALL_BYTES:
        return 0
    total = 0
    for part in parts:
        for attributes, text in _iter_elements(archive, part, "c"):
            if attributes.get("t") == "s":
                is_valid_index = text.isdecimal() and len(text) < 10 and int(text) < len(lengths)
                total += lengths[int(text)] if is_valid_index else max_length
    return total


def _iter_elements(archive: zipfile.ZipFile, part: zipfile.ZipInfo, tag: str) -> Iterator[tuple[dict[str, str], str]]:
    """The attributes and the text of each such element, without building a tree."""
    elements: list[tuple[dict[str, str], str]] = []
    opened: dict[str, str] = {}
    texts: list[str] = []

    def handle_start(name: str, attributes: dict[str, str]) -> None:
        nonlocal opened
        if name.rpartition(":")[2] == tag:
            opened = attributes
            texts.clear()

    def handle_end(name: str) -> None:
        if name.rpartition(":")[2] == tag:
            elements.append((opened, "".join(texts)))

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = (
        handle_start,
        handle_end,
        texts.append,
    )
    with archive.open(part) as xml:
        while chunk := xml.read(base.MIB):
            parser.Parse(chunk)
            yield from elements
            elements.clear()
