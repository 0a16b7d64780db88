"""The operators of filters. A table's cells are text, so these read a cell as a number where a number is needed.

A cell that holds no number, such as a blank or "N/A", is missing like None: it fails every test of order, and
arithmetic on it gives None.
"""

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import simpleeval

from inference.errors import Refused
from webapp.datasets.formats.base import BadRowError
from webapp.datasets.formats.values import AMBIGUOUS_NUMBER, parse_number

BOOLEANS = {"true": True, "false": False}
Operator = Callable[[Any, Any], Any]


class Cell(str):
    """The text of a kept column."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return BOOLEANS.get(self.strip().lower(), bool(self.strip()) and _to_number(self) != 0)


def _to_number(value: Any) -> int | float | None:
    """Return `value` as a number, or None if it is not one."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float) else None
    with suppress(ValueError):
        return int(value)
    if "," in value and AMBIGUOUS_NUMBER.fullmatch(value.strip()):
        raise Refused(f"the comma in {value} may mark thousands or decimals; write the column without thousands marks")
    try:
        return parse_number(value, "a cell")
    except BadRowError:
        return None


def _is_literal_text(value: Any) -> bool:
    return type(value) is str


def _is_equal(left: Any, right: Any) -> bool:
    """Text is compared with text as it is, so that "007" is not "7"; two cells are also equal as numbers."""
    for text, other in (left, right), (right, left):
        if isinstance(text, str) and isinstance(other, bool):
            return BOOLEANS.get(text.strip().lower(), text) == other
        if isinstance(text, str) and isinstance(other, int | float):
            return _to_number(text) == other
    if isinstance(left, Cell) and isinstance(right, Cell) and left != right:
        return (number := _to_number(left)) is not None and number == _to_number(right)
    return left == right


def _compare(comparison: Operator, left: Any, right: Any) -> bool:
    if left is None or right is None:
        return False
    numbers = _to_number(left), _to_number(right)
    if None not in numbers:
        return comparison(*numbers)
    for value, other in (left, right), (right, left):
        is_numeric = _to_number(other) is not None and not _is_literal_text(other)
        if isinstance(value, Cell) and is_numeric:
            return False
    return comparison(left, right)


def _calculate(calculation: Operator, left: Any, right: Any) -> Any:
    if left is None or right is None:
        return None
    if _is_literal_text(left) or _is_literal_text(right) or not any(isinstance(x, Cell) for x in (left, right)):
        operands = left, right
    elif None in (operands := (_to_number(left), _to_number(right))):
        return None
    try:
        return calculation(*operands)
    except ZeroDivisionError:
        return None


def _contains(item: Any, container: Any) -> bool:
    if isinstance(container, (list, tuple, set)):
        return any(_is_equal(item, member) for member in container)
    return item is not None and container is not None and item in container


_COMPARISONS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_CALCULATIONS = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow
OPERATORS = {
    **simpleeval.DEFAULT_OPERATORS,
    **{node: partial(_compare, comparison) for node, comparison in _COMPARISONS.items()},
    **{node: partial(_calculate, simpleeval.DEFAULT_OPERATORS[node]) for node in _CALCULATIONS},
    ast.USub: partial(_calculate, operator.sub, 0),
    ast.Eq: _is_equal,
    ast.NotEq: lambda left, right: not _is_equal(left, right),
    ast.In: _contains,
    ast.NotIn: lambda item, container: not _contains(item, container),
}
