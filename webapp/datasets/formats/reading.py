"""From a file to records."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import orjson

from inference.errors import Refused
from inference.messages import Tool
from training.records import Record
from webapp.datasets.formats import (
    base,
    conversations,
    guards,
    prose,
    scores,
    shapes,
    side_by_side,
    spreadsheet,
    tables,
)
from webapp.datasets.formats.annotation_tools import ToolExport
from webapp.datasets.formats.base import (
    BadRowError,
    Fields,
    ImportOptions,
    Progress,
    Row,
    Skipped,
    TrackedRow,
    UnrecognizedFormatError,
    normalize_column_name,
)
from webapp.datasets.formats.languages import parse_language_pair
from webapp.datasets.formats.shapes import RowShape
from webapp.datasets.formats.templates import STYLES, TEMPLATES
from webapp.datasets.formats.tools import attach_tools, parse_tool_definitions
from webapp.datasets.formats.turn_lists import convert_rendered, convert_turn_lists
from webapp.datasets.formats.turns import iter_unused_keys
from webapp.datasets.formats.values import (
    MARKS,
    apply_decimal_mark,
    decode_message_cells,
    find_column,
    is_blank,
    to_plain_json,
)
from webapp.datasets.formats.verdicts import WINNER
from webapp.datasets.texts import RESERVED_KEYS

SAMPLE_ROWS, SAMPLE_CHARACTERS = 200, 8_000_000
MAX_UNUSED_NAMES = 200
SCORE_COLUMN = re.compile(rf"(?:{'|'.join(scores.SCORE)})(?:s|_?[0-9]{{1,2}}|_[a-i])?")
UNRANKED_PARSERS = side_by_side.parse_response_columns, side_by_side.parse_response_list


class FileImport:
    """A file whose first rows have been looked at. Iterating streams a `Row` or a `Skipped` for each of its rows.

    A column that the format does not read is kept in each record's `meta`, and named in `unused_columns`. So is
    a key inside a message, under a name such as `messages.name`.
    """

    def __init__(self, path: Path, name: str, options: ImportOptions, progress: Progress) -> None:
        _check_options(options)
        self.path, self.name, self.options, self._progress = path, name, options, progress
        self._mapping = {field: normalize_column_name(column) for field, column in options.mapping.items()}
        self._replaced = {*self._mapping, *self._mapping.values()}
        self._expect = shapes.COLUMNS.union(self._replaced)
        if template := TEMPLATES.get(options.template):
            self._expect = self._expect.union(template.columns, *template.columns.values())
        else:
            self._replaced.update(*(shapes.FIELDS[field] for field in self._mapping))
        layout = tables.detect_container(path, name)
        self.is_prose = layout == "text" and not (template or self._mapping or prose.is_table(path, name, self._expect))
        self._has_cells = layout not in ("json", "parquet") and not self.is_prose
        self._unused: dict[str, None] = {}
        self._truncated_rows: set[int] = set()  # those whose conversation goes on after its last answer
        self._top, self.has_more = self._read_first_rows()
        self.tool = ToolExport.detect(self._get_sample_rows(), options, self._has_cells)
        self._top = list(self._flatten_rows(iter(self._top)))
        self.sample = self._get_sample_rows()
        if not self.sample:
            raise make_no_records_error(name, [item for item in self._top if isinstance(item, Skipped)])
        self.columns = list(dict.fromkeys(column for row in self.sample for column in row))
        if options.lines == "prompts" and self.columns == ["text"]:
            self._mapping, self._replaced = {"prompt": "text"}, {"text"}
        if "response_a" in self._mapping:
            self._replaced.update(filter(side_by_side.NUMBERED.fullmatch, self.columns))
        if "mqm" in name.lower() and not options.target_language:  # WMT names the languages only there
            origin, target = parse_language_pair(name)
            self.options = replace(options, source_language=options.source_language or origin, target_language=target)

    @cached_property
    def shape(self) -> RowShape:
        for column in self._mapping.values():
            if column not in self.columns:
                raise UnrecognizedFormatError(
                    f"{self.name} has no column named {column}. It has {self._format_columns()}."
                )
        if template := TEMPLATES.get(self.options.template):
            return RowShape(f"{template.label} template", (), partial(template.build_records, options=self.options))
        sample = [self._map_columns(row) for row in self.sample]
        if shape := shapes.detect_shape(sample, scored="score" in self._mapping):
            self._check_preference_is_read(shape, sample)
            return (
                replace(shape, name=f"{self.tool.name} export: {shape.name}", labels="people") if self.tool else shape
            )
        if "winner" in self.columns and not self.tool:
            raise UnrecognizedFormatError(
                f"{self.name} holds votes, but no responses in columns that are recognized: {self._format_columns()}.",
                "Use --map response_a=COLUMN --map response_b=COLUMN, or if it has none, `leaderboard --votes`.",
            )
        raise UnrecognizedFormatError(
            f"The format of {self.name} is not recognized from its columns: {self._format_columns()}.",
            "Name them prompt, response, chosen or rejected, or use `dataset import` with --map or --template.",
        )

    @property
    def unused_columns(self) -> list[str]:
        """The unused columns and message keys that have a value in the rows read so far."""
        return list(self._unused)

    @property
    def warnings(self) -> list[str]:
        """What the rows read so far hold that the import does not train on, other than unused columns."""
        warnings = [
            f"The mapping {field}={column} has no effect on a file that is read as {self.shape.name}."
            for field, column in self._mapping.items()
            if column in self._unused
        ]
        if rows := self._truncated_rows:
            warnings.append(
                f"Turns after the last answer with loss are not trained on, in {len(rows):,} "
                f"conversation{'s' if len(rows) > 1 else ''} (the first in row {min(rows):,})."
            )
        return warnings

    def __iter__(self) -> Iterator[Row | Skipped]:
        shape, skipped = self.shape, 0
        for item in self._iter_records(shape, self._flatten_rows(self._read_rows(self._progress))):
            if isinstance(item, Skipped) and (skipped := skipped + 1) > base.MAX_SKIPPED:
                raise Refused(
                    f"More than {base.MAX_SKIPPED:,} rows of {self.name} cannot be read as {shape.name}. "
                    f"Row {item.row}: {item.reason}."
                )
            yield item

    def preview(self) -> list[Row | Skipped]:
        """What the first rows give."""
        return list(self._iter_records(self.shape, iter(self._top)))

    def _check_preference_is_read(self, shape: RowShape, sample: list[Fields]) -> None:
        """Stop where the file seems to state a preference that `shape` would lose or misread."""
        if shape.parse is side_by_side.parse_battle and not self.options.label_names:
            guards.check_winner_is_no_scale(sample)
        if shape.parse is conversations.parse_instruction and "response" not in self._mapping:
            guards.check_answers_are_no_votes(self.name, sample)
        if shape.parse in UNRANKED_PARSERS and not self.options.unranked:
            records = [item.record for item in self._iter_records(shape, iter(self._top)) if isinstance(item, Row)]
            guards.check_no_unread_verdict(self.name, records, self.sample, self.unused_columns)

    def _format_columns(self) -> str:
        return ", ".join(column[:40] for column in self.columns[:20])

    def _read_rows(self, progress: Progress) -> tables.Rows:
        if self.is_prose:
            return prose.read_rows(self.path, self.name, self.options.lines, progress)
        separator = base.SEPARATORS.get(self.options.separator, "")
        return tables.read_rows(self.path, self._expect, name=self.name, separator=separator, progress=progress)

    def _read_first_rows(self) -> tuple[list[tuple[int, Fields] | Skipped], bool]:
        """Return the rows of the sample, and whether the file may have more."""
        top, size = [], 0
        with closing(self._read_rows(base.discard_progress)) as rows:
            for item in rows:
                top.append(item)
                size += len(repr(item))
                if len(top) == SAMPLE_ROWS or size > SAMPLE_CHARACTERS:
                    return top, True
        return top, False

    def _get_sample_rows(self) -> list[Fields]:
        return [item[1] for item in self._top if not isinstance(item, Skipped)]

    def _flatten_rows(self, rows: Iterator[tuple[int, Fields] | Skipped]) -> Iterator[tuple[int, Fields] | Skipped]:
        return self.tool.flatten(rows) if self.tool else rows

    def _map_columns(self, row: Fields) -> Fields:
        if self._mapping:
            mapped = {field: row.get(column) for field, column in self._mapping.items()}
            row = {column: row[column] for column in row if column not in self._replaced} | mapped
        if spreadsheet.MARKER in row:
            return {key: spreadsheet.unescape(cell) if isinstance(cell, str) else cell for key, cell in row.items()}
        return convert_turn_lists(decode_message_cells(row) if self._has_cells else row)

    def _apply_options(self, row: Fields) -> Fields:
        """With the scores and the winner as the options say that they are written."""
        if mark := self.options.decimal:
            row = row | {name: apply_decimal_mark(row[name], mark) for name in row if SCORE_COLUMN.fullmatch(name)}
        if self.options.label_names and (name := find_column(row, WINNER)):
            names = {str(number): label for number, label in enumerate(self.options.label_names)}
            row = row | {name: names.get(str(row[name]).strip().removesuffix(".0"), row[name])}
        return row

    def _iter_records(self, shape: RowShape, rows: Iterator[tuple[int, Fields] | Skipped]) -> Iterator[Row | Skipped]:
        if shape.grouped:
            return scores.group_rankings(self._parse_rows(partial(shape.parse, options=self.options), rows))
        return self._parse_rows(shape.parse, rows)

    def _parse_rows(self, parse: Any, rows: Iterator[tuple[int, Fields] | Skipped]) -> Iterator[Any]:
        for item in rows:
            if isinstance(item, Skipped):
                yield item
                continue
            number, original = item
            try:
                mapped = self._map_columns(original)
                if spreadsheet.MARKER not in mapped and not self.options.template:
                    mapped = convert_rendered(mapped)
                row = TrackedRow(self._apply_options(mapped))
                result = parse(row)
                tools = [] if isinstance(result, scores.ScoredRow) else _parse_tools(row)
                unused = self._collect_unused(original, row.used) | self._collect_unused_keys(mapped, row.used)
            except BadRowError as problem:
                yield Skipped(number, str(problem))
                continue
            if isinstance(result, scores.ScoredRow):
                yield number, result._replace(unused=orjson.dumps(unused))
            elif isinstance(result, Record):
                if conversations.TRAILING_TURNS in result.meta:
                    self._truncated_rows.add(number)
                yield Row(number, _attach_tools_and_meta(result, tools, unused))
            elif result:
                yield from (Row(number, _attach_tools_and_meta(record, tools, unused)) for record in result)
            else:
                yield Skipped(number, "holds no record")

    def _collect_unused(self, original: Fields, used: set[str]) -> Fields:
        if self._mapping:
            used = (used - self._replaced) | {column for field, column in self._mapping.items() if field in used}
        if original.keys() <= used:
            return {}
        unused = {}
        for name, value in original.items():
            if name not in used and name != spreadsheet.MARKER and not is_blank(value):
                self._unused[name] = None
                unused[f"{name}_column" if name in RESERVED_KEYS else name] = to_plain_json(value)
        return unused

    def _collect_unused_keys(self, row: Fields, used: set[str]) -> Fields:
        """Return the values of the keys that were not read inside the messages of the `used` columns."""
        unused: dict[str, list[Any]] = {}
        for column, cell in row.items():
            if isinstance(cell, list | dict) and column in used and "message_tree_id" not in row:
                for path, value in iter_unused_keys(cell):
                    name = f"{self._mapping.get(column, column)}.{path[:100]}"
                    if name in self._unused or len(self._unused) < MAX_UNUSED_NAMES:
                        self._unused[name] = None
                    unused.setdefault(name, []).append(to_plain_json(value))
        return unused


def _parse_tools(row: TrackedRow) -> list[Tool]:
    """From `tools` or `functions`, or from inside `input` in OpenAI's preference form."""
    if name := find_column(row, ("tools", "functions")):
        tools = parse_tool_definitions(row[name])
        if not tools and row[name] != "[]":
            row.used.discard(name)
        return tools
    request = dict.get(row, "input")
    return parse_tool_definitions(request.get("tools")) if isinstance(request, dict) else []


def _attach_tools_and_meta(record: Record, tools: list[Tool], unused: Fields) -> Record:
    record = attach_tools(record, tools) if tools else record
    return replace(record, meta=unused | record.meta) if unused else record


def _check_options(options: ImportOptions) -> None:
    template = TEMPLATES.get(options.template)
    for what, values, choices in (
        ("template", [options.template], list(TEMPLATES)),
        ("style", [options.style], list(STYLES)),
        ("way to read lines", [options.lines], list(prose.UNITS)),
        ("separator", [options.separator], list(base.SEPARATORS)),
        ("decimal mark", [options.decimal], list(MARKS)),
        ("field", list(options.mapping), list(template.columns if template else shapes.FIELDS)),
    ):
        for value in values:
            if value and value not in choices:
                raise Refused(f"There is no {what} named {value}. Choose from {', '.join(choices)}.")


def make_no_records_error(name: str, skipped: list[Skipped]) -> Refused:
    if not skipped:
        return Refused(f"{name} has no rows of data.")
    return Refused(f"No row of {name} could be read. Row {skipped[0].row}: {skipped[0].reason}.")


def read(
    path: Path | str,
    options: ImportOptions | None = None,
    *,
    name: str = "",
    progress: Progress = base.discard_progress,
) -> FileImport:
    """`name` stands for the file's name, in messages and for its suffix. `progress` is told the fraction read."""
    return FileImport(Path(path), name or Path(path).name, options or ImportOptions(), progress)
