"""Finding the row that names a table's columns, below any title."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from webapp.datasets.formats.base import normalize_column_name

SEARCHED_ROWS = 30


class Header(NamedTuple):
    match_count: int  # how many of its names the caller expects
    width: int
    position: int


def find_header(rows: Sequence[Sequence[str]], expect: Collection[str]) -> Header:
    """The row with the most expected names, or else the first that is as full as the table's rows."""
    widths = [sum(1 for cell in row if cell.strip()) for row in rows]
    if not any(widths):
        return Header(0, 0, 0)
    best = Header(0, 0, 0)
    for position, row in enumerate(rows):
        match_count = len({normalize_column_name(cell) for cell in row if len(cell) < 100}.intersection(expect))
        # One familiar word in a row like those above it is data, unless the table has one column and a title.
        believable = match_count > 1 or widths[position] > max(widths[:position], default=0) or max(widths) == 1
        if match_count > best.match_count and believable:
            best = Header(match_count, widths[position], position)
    modal_width = max(Counter(filter(None, widths)).items(), key=lambda item: item[::-1])[0]
    if best.match_count:
        return best
    position = next(position for position, width in enumerate(widths) if width >= modal_width)
    return Header(0, widths[position], position)
