"""Texts, numbers and lists out of a row's fields. Each raises `BadRowError` with the reason."""

import ast
import base64
import json
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import orjson

from webapp.datasets.formats.base import BadRowError, Fields, find_storage_error, format_value

MESSAGES = re.compile(r"""(?:\[\s*\{\s*["'](?:role|content|from|value)|\{\s*["'](?:from|messages))["']\s*:""")
GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([ ,.])\d{3}(?:\2\d{3})*)(?!\2)((?:[,.]\d+)?)")
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([,.])\d{3}")
MARKS = {".": "point", ",": "comma"}
YES, NO = ("true", "1", "1.0", "yes", "good", "desirable"), ("false", "0", "0.0", "no", "bad", "undesirable")


def find_column(row: Fields, names: Sequence[str]) -> str:
    """The first of `names` that the row has, or ""."""
    for name in names:
        if name in row:
            return name
    return ""


def is_blank(value: Any) -> bool:
    """Whether `value` is null, NaN or empty. False and 0 are values."""
    return value in (None, "", [], {}) or value != value


def parse_optional_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes a missing cell as NaN
        return ""
    if isinstance(value, (bool, int, float)):
        return json.dumps(value)
    raise BadRowError(f"{what} is {format_value(value)}, not text")


def parse_text(value: Any, what: str) -> str:
    result = value if type(value) is str else parse_optional_text(value, what)
    if not result or result.isspace():
        raise BadRowError(f"{what} is {'missing' if value is None else 'empty'}")
    return result


def to_keyword(value: Any) -> str:
    return str(value).strip().casefold()


def parse_number(value: Any, what: str) -> float:
    try:
        result = float(_strip_thousands_marks(value).replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise BadRowError(f"{what} is {format_value(value)}, not a number")
    return result


def parse_numbers(values: Sequence[Any], what: str) -> list[float]:
    """Scores to be compared. Whether 1,200 or 1.200 has decimals is told by the mark that the others use."""
    result = [parse_number(value, what) for value in values]
    cells = [_strip_thousands_marks(value) if isinstance(value, str) else "" for value in values]
    ambiguous = {index: match[1] for index, cell in enumerate(cells) if (match := AMBIGUOUS_NUMBER.fullmatch(cell))}
    if ambiguous and (len(ambiguous) < len(cells) or len(set(ambiguous.values())) > 1):
        others = "".join(cell for index, cell in enumerate(cells) if index not in ambiguous)
        decimal = {mark for mark in ",." if mark in others}
        for index, mark in ambiguous.items():
            if not decimal:
                raise BadRowError(
                    f"{what} is {format_value(values[index])}, whose {MARKS[mark]} may mark thousands or decimals; "
                    "state the decimal mark"
                )
            if mark not in decimal:
                result[index] = float(cells[index].replace(mark, ""))
    return result


def apply_decimal_mark(value: Any, mark: str) -> Any:
    """A cell or a list of cells as numbers, by the mark that the user stated. Other values stay as they are."""
    if isinstance(value, list):
        return [apply_decimal_mark(item, mark) for item in value]
    if not isinstance(value, str):
        return value
    integer_part, _, fraction = _normalize_cell(value).partition(mark)
    if (grouped := GROUPED.fullmatch(integer_part)) and not grouped[3]:
        integer_part = integer_part.replace(grouped[2], "")
    with suppress(ValueError):
        return float(f"{integer_part}.{fraction}")
    if (set(MARKS) - {mark}) & set(value) and not value.startswith("["):
        raise BadRowError(f"{format_value(value)} is not a number with a decimal {MARKS[mark]}")
    return value


def _normalize_cell(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().replace("−", "-")


def _strip_thousands_marks(cell: str) -> str:
    """Without the marks between thousands, where they can be nothing else."""
    cell = _normalize_cell(cell)
    grouped = None if AMBIGUOUS_NUMBER.fullmatch(cell) else GROUPED.fullmatch(cell)
    return grouped[1].replace(grouped[2], "") + grouped[3] if grouped else cell


def parse_boolean(value: Any, what: str) -> bool:
    if to_keyword(value) not in YES + NO:
        raise BadRowError(f"{what} is {format_value(value)}, not true or false")
    return to_keyword(value) in YES


def parse_list(value: Any, what: str) -> list[Any]:
    """A list, which a table holds as JSON in one cell."""
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRowError(f"{what} is {format_value(value)}, not a list") from None
        if reason := find_storage_error(value):
            raise BadRowError(reason)
    if isinstance(value, list):
        return value
    if parse_optional_text(value, what).strip():
        raise BadRowError(f"{what} is {format_value(value)}, not a list")
    return []


def decode_message_cells(row: Fields) -> Fields:
    """A table holds a conversation in one cell: as JSON, or as pandas writes a list."""
    return {
        name: decode_cell(cell) if isinstance(cell, str) and MESSAGES.match(cell) else cell
        for name, cell in row.items()
    }


def decode_cell(cell: Any) -> Any:
    """The list or object that a text spells, in JSON or as Python prints it. Any other value stays as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(cell)
            return cell if find_storage_error(value) else value
    return cell


def to_plain_json(value: Any) -> Any:
    """`value` in JSON's own types. Parquet also has dates, decimals and bytes, which become text."""
    if isinstance(value, str):
        return value
    try:
        return orjson.loads(orjson.dumps(value, default=_as_text, option=orjson.OPT_NON_STR_KEYS))
    except TypeError:
        raise BadRowError(f"{format_value(value)} cannot be stored as JSON") from None


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def rank_by_score(scores: Sequence[float]) -> list[int]:
    """The highest score ranks 0, and equal scores tie. Rounding keeps the order of a sum from breaking a tie."""
    rounded = [round(score, 9) for score in scores]
    order = sorted(set(rounded), reverse=True)
    return [order.index(score) for score in rounded]
