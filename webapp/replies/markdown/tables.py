"""GitHub's tables, as models write them. It replaces markdown-it's rule, from which it differs in three ways.

A `|` inside code or maths does not split a cell. Cells past the header's are kept. A short row is not padded with
empty cells, which would let a few kilobytes of text make a million of them.
"""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine

from webapp.replies.markdown import maths

CELL = "cell"  # the `info` of a cell's inline token
DELIMITER = re.compile(r"(:?)-+(:?)")
ALIGNMENTS = {(":", ":"): "center", ("", ":"): "right", (":", ""): "left"}
# An escape, a code span, a formula, or a bar that is in none of them.
CELL_TOKEN = re.compile(
    rf"\\[|`$]|(?<!`)(?P<ticks>`{{1,3}})(?!`).{{1,500}}?(?<!`)(?P=ticks)(?!`)|{maths.INLINE.pattern}|\|"
)


def parse_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    if start + 2 > end or state.sCount[start + 1] < state.blkIndent or "|" not in (heading := getLine(state, start)):
        return False
    if state.is_code_block(start) or state.is_code_block(start + 1):
        return False
    alignments = _parse_alignments(getLine(state, start + 1).strip())
    if not alignments or len(headings := _split_cells(heading, len(alignments))) != len(alignments):
        return False
    if silent:
        return True

    outer, state.parentType = state.parentType, "table"
    terminators, rows = state.md.block.ruler.getRules("blockquote"), []
    for number in range(start + 2, end):
        if not (line := getLine(state, number)).strip() or state.sCount[number] < state.blkIndent:
            break
        if state.is_code_block(number) or any(rule(state, number, end, True) for rule in terminators):
            break
        rows.append(_split_cells(line, len(alignments)))
    state.parentType, state.line = outer, start + 2 + len(rows)

    state.push("table_open", "table", 1).map = [start, state.line]
    _push_section(state, "thead", "th", [headings], alignments)
    if rows:
        _push_section(state, "tbody", "td", rows, alignments)
    state.push("table_close", "table", -1)
    return True


def _parse_alignments(line: str) -> list[str]:
    """Of each column, if this is the line under a table's heading."""
    if len(line) < 2 or line[0] not in "|:-" or re.match(r"-\s", line):  # "- " starts a list item
        return []
    columns = [DELIMITER.fullmatch(cell) for cell in _trim_cells(line.split("|"))]
    return [ALIGNMENTS.get((column[1], column[2]), "") for column in columns if column] if all(columns) else []


def _split_cells(line: str, columns: int) -> list[str]:
    cells, start = [], 0
    for match in CELL_TOKEN.finditer(line):
        if match[0] == "|":
            cells.append(line[start : match.start()])
            start = match.end()
    cells = _trim_cells([cell.replace("\\|", "|") for cell in [*cells, line[start:]]])
    if len(cells) != columns and len(plain := _trim_cells(escapedSplit(line))) == columns:
        return plain  # stray dollars or backticks in two cells looked like one span
    return cells


def _trim_cells(cells: list[str]) -> list[str]:
    """Without what lies outside the outer bars."""
    cells = [cell.strip() for cell in cells]
    return cells[not cells[0] : len(cells) - (not cells[-1])]


def _push_section(state: StateBlock, section: str, tag: str, rows: list[list[str]], alignments: list[str]) -> None:
    state.push(f"{section}_open", section, 1)
    for row in rows:
        state.push("tr_open", "tr", 1)
        for column, content in enumerate(row):
            state.push(f"{tag}_open", tag, 1).info = alignments[column] if column < len(alignments) else ""
            inline = state.push("inline", "", 0)
            inline.content, inline.children, inline.info = content, [], CELL
            state.push(f"{tag}_close", tag, -1)
        state.push("tr_close", "tr", -1)
    state.push(f"{section}_close", section, -1)
