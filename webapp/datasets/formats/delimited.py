"""The cells of CSV and TSV files."""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice

from inference.errors import Refused
from webapp.datasets.formats import base, headers
from webapp.datasets.formats.streams import TextStream

Cells = Iterator[tuple[int, list[str]]]


def read_cells(text: TextStream, expect: Collection[str], stated: str = "") -> Cells:
    """Rows are numbered as a spreadsheet shows them. `stated` is the separator, if the user gave one."""
    csv.field_size_limit(max(csv.field_size_limit(), base.MAX_ROW_CHARACTERS))
    head = text.read_head()
    samples = {separator: _sample(head, separator) for separator in stated or base.SEPARATORS.values()}
    header_by_separator = {separator: headers.find_header(rows, expect) for separator, rows in samples.items()}
    fits = {
        candidate: (
            header_by_separator[candidate].match_count,
            *_measure_regularity(samples[candidate], header_by_separator[candidate]),
        )
        for candidate in header_by_separator
    }
    separator, *rivals = [candidate for candidate in fits if fits[candidate] == max(fits.values())]
    if rivals and fits[separator][1] == 1:
        raise base.UnrecognizedFormatError(
            f"The cells of {text.name} may be separated by {separator!r} or by {rivals[0]!r}.",
            "State which with --separator.",
        )
    header = header_by_separator[separator]
    header_line = "".join(islice(io.StringIO(head, newline=""), header.position, header.position + 1))
    lines = text.iter_lines()
    if header_line.endswith("\r\n"):  # Whatever gave the file Windows line ends also gave them to its cells.
        lines = (line[:-2] + "\n" if line.endswith("\r\n") else line for line in lines)
    if separator == "\t":
        width = len(samples[separator][header.position]) if header.width else 1
        # WMT's files quote nothing, so a translation in quotation marks keeps them.
        return _read_tsv(lines, width, quotes_are_text="\tseverity" in header_line)
    spaced = header_line.count(separator + " ") == header_line.count(separator)
    return _read_csv(text.name, lines, separator, spaced)


def _sample(head: str, separator: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
    return list(islice(reader, headers.SEARCHED_ROWS))


def _measure_regularity(rows: list[list[str]], header: headers.Header) -> tuple[float, int]:
    """The right separator gives several columns, and as many in every row."""
    table = [row for row in rows[header.position :] if any(row)]
    if not table or len(table[0]) < 2:
        return 0, 0
    return sum(len(row) == len(table[0]) for row in table) / len(table), len(table[0])


def _read_csv(name: str, lines: Iterator[str], separator: str, spaced: bool) -> Cells:
    number = 0
    try:
        for number, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True), 1):
            yield number, row
    except csv.Error as error:
        if "field limit" in str(error):
            raise base.make_row_length_error(name, number + 1) from None
        # Where this row ends is anybody's guess, so the rows after it cannot be trusted either.
        raise Refused(
            f"Row {number + 1} of {name} has a quotation mark that is not closed, or not doubled inside a quoted cell."
        ) from None


def _read_tsv(lines: Iterator[str], width: int, quotes_are_text: bool) -> Cells:
    """Spreadsheets quote such files and most programs do not, so a quote that does not work as one is text."""
    pending: deque[str] = deque()
    consumed: list[str] = []

    def iter_lines() -> Iterator[str]:
        while line := pending.popleft() if pending else next(lines, ""):
            consumed.append(line)
            yield line

    for number, line in enumerate(iter_lines(), 1):
        row = line.rstrip("\r\n").split("\t")
        if re.search(r'(?:^|\t)"', line) and not (quotes_are_text and '""' not in line):
            pending.appendleft(consumed.pop())
            try:
                parsed = next(csv.reader(iter_lines(), delimiter="\t", strict=True))
            except csv.Error:
                parsed = None
            swallowed_rows = 1 < width == len(row) and len(consumed) > 1 and consumed[1].count("\t") == width - 1
            if parsed is None or swallowed_rows or len(parsed) != width == len(row):
                pending.extendleft(reversed(consumed[1:]))
            else:
                row = parsed
        consumed.clear()
        yield number, row
