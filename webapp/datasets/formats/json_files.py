"""The values of a JSON or JSON Lines file, one at a time."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import orjson

from inference.errors import Refused
from webapp.datasets.formats import base
from webapp.datasets.formats.base import Skipped
from webapp.datasets.formats.streams import TextStream

# The start of {"version": "2.0", "data": [ ... ]}
WRAPPER = re.compile(
    r'\s*\{\s*(?:"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,\s*)*'
    r'"(?:data|rows|records|items|examples|instances|questions|prompts|train)"\s*:\s*(?=\[)'
)
SPACE = re.compile(r"\s*")
DECODER = json.JSONDecoder(strict=False)

Values = Iterator[tuple[int, Any] | Skipped]
Check = Callable[[int, Any], tuple[int, Any] | Skipped]


def read_values(text: TextStream, *, named_lines: bool, check: Check = base.check_storable) -> Values:
    """Rows are numbered by line in JSON Lines, and by position in an array. `check` sees all that may be flawed."""
    head = text.read_head()
    first, *others = re.split(r"[\r\n]+", head.strip(), maxsplit=1)
    if others and _is_json(first):
        return _read_lines(text, check)
    if wrapper := WRAPPER.match(head):
        return _Scanner(text, check, wrapper.end()).read_array(wrapped=True)
    if first.startswith("["):
        return _Scanner(text, check).read_array(wrapped=False)
    if first.strip() == "{" or (first.startswith("{") and not named_lines and not others):
        return _Scanner(text, check).read_sequence()
    return _read_lines(text, check)


def _is_json(line: str) -> bool:
    try:
        DECODER.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _read_lines(text: TextStream, check: Check) -> Values:
    for number, line in enumerate(text.iter_lines(), 1):
        if line.isspace():
            continue
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError:
            yield _parse_leniently(number, line, check)
            continue
        # orjson refuses lone surrogates, and the line's text rules out the other flaws faster than a walk does.
        suspect = "\\u0000" in line or line.count("[") + line.count("{") > base.MAX_DEPTH
        yield check(number, value) if suspect else (number, value)


def _parse_leniently(number: int, line: str, check: Check) -> tuple[int, Any] | Skipped:
    """The standard parser also takes the NaN that Python writes, and a byte-order mark is left by joining files."""
    try:
        return check(number, DECODER.decode(line.lstrip("\ufeff")))
    except json.JSONDecodeError as error:
        return Skipped(number, f"not valid JSON: {error.msg} (column {error.colno})")
    except (ValueError, RecursionError):
        return Skipped(number, "nested too deeply, or holds a number that is too long")


class _Scanner:
    """Parses value by value from a sliding buffer. Unlike ijson's parser, it keeps lone surrogates to report."""

    def __init__(self, text: TextStream, check: Check, skip: int = 0) -> None:
        self.text, self.check, self.buffer, self.at = text, check, "", 0
        self.lines_before = text.read(skip).count("\n")

    def read_array(self, *, wrapped: bool) -> Values:
        self._peek()
        self.at += 1
        for number in count(1):
            if self._peek() == "]":
                break
            yield self.check(number, self._read_value(number))
            if self._peek() == ",":
                self.at += 1
            elif self._peek() != "]":
                raise self._make_syntax_error("expected a comma or a closing bracket", self.at)
        self.at += 1
        if wrapped:
            self._close_wrapper()
        if self._peek():
            raise self._make_syntax_error("there is more after the end of the list", self.at)

    def read_sequence(self) -> Values:
        for number in count(1):
            if not self._peek():
                return
            yield self.check(number, self._read_value(number))

    def _close_wrapper(self) -> None:
        while self._peek() in (",", ":"):
            self.at += 1
            self._peek()
            self._read_value(1)
        if self._peek() != "}":
            raise self._make_syntax_error("expected a closing brace", self.at)
        self.at += 1

    def _fill(self) -> bool:
        more = self.text.read(base.MIB)
        if more:
            self.lines_before += self.buffer.count("\n", 0, self.at)
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self.at = SPACE.match(self.buffer, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.buffer) or not self._fill():
                return self.buffer[self.at : self.at + 1]

    def _read_value(self, number: int) -> Any:
        base.check_count(self.text.name, number)
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 16
                if cut_off and len(self.buffer) - self.at > base.MAX_ROW_CHARACTERS:
                    raise base.make_row_length_error(self.text.name, number) from None
                if not (cut_off and self._fill()):
                    raise self._make_syntax_error(error.msg, error.pos) from None
            except (ValueError, RecursionError):
                raise self._make_syntax_error("nested too deeply, or a number is too long", self.at) from None
            else:
                if end < len(self.buffer) or not self._fill():
                    self.at = end
                    return value

    def _make_syntax_error(self, reason: str, position: int) -> Refused:
        line = self.lines_before + self.buffer.count("\n", 0, position) + 1
        return Refused(f"{self.text.name} is not valid JSON at line {line}: {reason.removesuffix(' at')}.")
