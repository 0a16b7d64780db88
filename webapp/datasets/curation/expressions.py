"""Filters written as Python expressions, such as `category == "sums" and length < 2000`. simpleeval runs them."""

import ast
from collections.abc import Callable, Collection, Mapping
from statistics import fmean
from typing import Any

import regex
import simpleeval

from inference.errors import Refused
from training.records import Record, Response, is_held_out
from webapp.datasets import texts
from webapp.datasets.curation.operators import OPERATORS, Cell

MAX_LENGTH = 2000
MATCH_SECONDS = 1


def _get_best_response(record: Record) -> Response:
    return min(record.responses, key=lambda response: (response.bad, response.rank), default=Response(""))


def _get_best_value(record: Record, values: Any) -> Any:
    """From a list with one value for each response."""
    fits = record.responses and isinstance(values, list) and len(values) == len(record.responses)
    return values[record.responses.index(_get_best_response(record))] if fits else None


def _compute_length_ratio(record: Record) -> float:
    lengths = [len(texts.get_answer_text(response)) or 1 for response in record.responses]
    return fmean([lengths[winner] / lengths[loser] for winner, loser in record.pairs()] or [1])


def _get_last_user_text(record: Record) -> str:
    return next((turn["content"] for turn in reversed(record.context) if turn["role"] == "user"), "")


VARIABLES: dict[str, Callable[[Record], Any]] = {
    "prompt": _get_last_user_text,
    "response": lambda record: texts.get_answer_text(_get_best_response(record)),
    "reasoning": lambda record: _get_best_response(record).reasoning,
    "text": texts.get_full_text,
    "length": lambda record: len(
        texts.get_answer_text(_get_best_response(record)) if record.responses else _get_last_user_text(record)
    ),
    "prompt_length": lambda record: sum(len(turn["content"]) for turn in record.context),
    "length_ratio": _compute_length_ratio,
    "turns": lambda record: sum(turn["role"] == "user" for turn in record.context),
    "responses": lambda record: len(record.responses),
    "pairs": lambda record: sum(1 for _ in record.pairs()),
    "score": lambda record: _get_best_value(record, record.meta.get("scores")),
    "model": lambda record: _get_best_response(record).model,
    "bad": lambda record: _get_best_response(record).bad,
    "cut_off": lambda record: not all(response.complete for response in record.responses),
    "calls_tools": lambda record: any(response.tool_calls for response in record.responses),
    "held_out": is_held_out,
    "labelled_by": lambda record: record.labelled_by or "unknown",
}
CONSTANTS = {"true": True, "false": False, "null": None}
FUNCTIONS = {
    "len": lambda value: 0 if value is None else len(value),
    "lower": lambda value: _to_text(value).casefold(),
    "matches": lambda value, pattern: bool(regex.search(pattern, _to_text(value), timeout=MATCH_SECONDS)),
}


def _to_text(value: Any) -> str:
    return "" if value is None else str(value)


class Condition:
    """An expression over the names in `columns` and `variables`. A column hides a variable of the same name."""

    def __init__(self, expression: str, columns: Collection[str], variables: Collection[str] = ()) -> None:
        self.expression = expression.strip()
        try:
            if len(self.expression) > MAX_LENGTH:
                raise Refused(f"A filter has at most {MAX_LENGTH:,} characters.")
            self._tree = ast.parse(self.expression, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise Refused(
                f'The filter {self.expression} cannot be read. Write it as in: category == "sums" and length < 2000'
            ) from None
        named = {node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name)}
        self.names = named - FUNCTIONS.keys() - CONSTANTS.keys()
        if unknown := sorted(self.names - {*columns, *variables}):
            raise Refused(
                f"The filter names {unknown[0]}, which is no column. Put a text between quotation marks, "
                f"or choose from {', '.join(dict.fromkeys([*columns, *variables]))}."
            )
        self._evaluator = simpleeval.EvalWithCompoundTypes(OPERATORS, dict(FUNCTIONS))

    def evaluate(self, values: Mapping[str, Any]) -> bool:
        self._evaluator.names = CONSTANTS | {name: values.get(name) for name in self.names}
        try:
            return bool(self._evaluator.eval(self.expression, self._tree))
        except Exception as error:  # The expression is the user's, and any operation in it may fail.
            raise Refused(f"The filter {self.expression} cannot be evaluated: {error}") from None


class RecordFilter(Condition):
    def __init__(self, expression: str, columns: Collection[str]) -> None:
        super().__init__(expression, columns, VARIABLES)
        self._columns = set(columns)

    def __call__(self, record: Record) -> bool:
        return self.evaluate({name: self._get_value(record, name) for name in self.names})

    def _get_value(self, record: Record, name: str) -> Any:
        if name in record.meta:
            value = record.meta[name]
            return Cell(value) if isinstance(value, str) else value
        if name in (criteria := texts.get_criteria(record)):
            return _get_best_value(record, criteria[name])
        return None if name in self._columns else VARIABLES[name](record)
