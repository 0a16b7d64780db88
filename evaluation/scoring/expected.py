"""Whether a reply means the same as the expected answer: as tool calls, JSON, a number, a formula or text.

Published benchmarks do not use this. They keep their published scoring.
"""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from evaluation.scoring import json_values, maths, numbers, statements
from evaluation.scoring.json_values import NOT_JSON
from evaluation.scoring.text import extract_final_answer
from evaluation.sources import SourceRow
from inference.errors import Unsupported
from inference.messages import Message, extract_reasoning, make_assistant_message
from training.records import Record, Response

logger = logging.getLogger(__name__)
ANSWER_COLUMNS = (
    *("answer", "answers", "expected", "expected_answer", "final_answer"),
    *("ground_truth", "solution", "reference", "target"),
)
MAX_FORMULA_CHARACTERS = 300
_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q|Problem):")  # A base model goes on to invent the next example.
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")
_EXPRESSION = re.compile(r"(?:[\d\s.,+*/=()\[\]<>-]|(?<![a-z])[a-z](?![a-z]))+")
_OPERATION = re.compile(r"[\w)] ?[+*/=<>] ?[\w(-]|[a-z] ?- ?\w|\w ?- ?[a-z]|^[(\[].*,.*[)\]]$")
_SPACE_BESIDE_SYMBOL = re.compile(r" (?:(?<=\W )|(?=\W))")
_DATE_OR_PHONE = re.compile(r"\d+/\d+/\d+|^\+\d")


class _FormulaPair(NamedTuple):
    """A comparison that only the sandbox can decide."""

    expected: str
    reply: str


def get_column(record: Record, *names: str) -> Any:
    """Return the first of the kept columns `names` that is not blank, however it is spelled."""
    return SourceRow("", record.meta).get(*names) if record.meta else None


def decode_cell(value: Any) -> Any:
    """Return the list or object that a table's cell holds as JSON text, or else `value`."""
    decoded = json_values.parse_container(value) if isinstance(value, str) else NOT_JSON
    return value if decoded is NOT_JSON else decoded


def get_expected(record: Record) -> list[Response]:
    """Return the acceptable answers: those in an answer column, or else the record's best responses."""
    value = get_column(record, *ANSWER_COLUMNS)
    if value is not None:
        is_alternatives = isinstance(value, list) and not json_values.read_functions(value)
        answers = value if is_alternatives else [value]
        return [Response(answer if isinstance(answer, str) else json.dumps(answer)) for answer in answers]
    best_rank = min((response.rank for response in record.responses), default=0)
    best = [response for response in record.responses if response.rank == best_rank and not response.bad]
    return [response for response in best if response.complete and (response.text.strip() or response.tool_calls)]


def get_schema(record: Record) -> Any:
    """Return the JSON schema in the record's `schema` or `response_format` column, or None."""
    schema = decode_cell(get_column(record, "schema", "json_schema"))
    response_format = decode_cell(get_column(record, "response_format"))
    if schema is None and isinstance(response_format, dict) and isinstance(response_format.get("json_schema"), dict):
        return response_format["json_schema"].get("schema")
    return schema


def match_expected(cases: Sequence[tuple[Record, Message]]) -> list[bool | None]:
    """Return whether each reply matches an expected answer of its record. None: a formula, and there is no sandbox."""
    rows = []
    for record, reply in cases:
        question = record.context[-1]["content"] if record.context else ""
        rows.append([_compare(reply, expected.message, question) for expected in get_expected(record)])
    return _resolve_formulas(rows)


def match_answers(cases: Sequence[tuple[str, Sequence[str], str]]) -> list[bool | None]:
    """As `match_expected`, for each (reply, acceptable answers, question) of plain texts."""
    rows = [
        [_compare(make_assistant_message(reply), make_assistant_message(answer), question) for answer in answers]
        for reply, answers, question in cases
    ]
    return _resolve_formulas(rows)


def _resolve_formulas(rows: list[list[bool | _FormulaPair]]) -> list[bool | None]:
    """Reduce each row of comparisons to one result, with one run of the sandbox for all formulas."""
    undecided = (outcome for row in rows if True not in row for outcome in row)
    pairs = list(dict.fromkeys(outcome for outcome in undecided if isinstance(outcome, _FormulaPair)))
    equivalences: dict[object, bool | None] = {True: True, False: False}
    try:
        equivalences.update(zip(pairs, maths.check_equivalence(pairs), strict=True))
    except Unsupported as error:
        logger.warning("%d formulas are left unmarked: %s", len(pairs), error)
    outcomes = ([equivalences.get(outcome) for outcome in row] for row in rows)
    return [True if True in row else None if None in row else False for row in outcomes]


def _compare(reply: Message, expected: Message, question: str) -> bool | _FormulaPair:
    reply_text = extract_reasoning(reply)["content"].strip()
    expected_text = extract_reasoning(expected)["content"].strip()
    reply_calls = json_values.list_functions(reply.get("tool_calls", []))
    expected_calls = json_values.list_functions(expected.get("tool_calls", []))
    expected_value = json_values.parse_container(expected_text)
    if reply_calls or expected_calls:
        return json_values.is_same_calls(reply_calls, expected_calls or json_values.read_functions(expected_value))
    if reply_text == expected_text or not reply_text:
        return bool(reply_text)
    if expected_value is not NOT_JSON:
        value, prose = json_values.extract_container(reply_text)
        return json_values.is_same_value(value, expected_value) and not statements.has_negation(prose)
    return _compare_texts(reply_text, _extract_answer(expected_text), question)


def _extract_answer(text: str) -> str:
    """Return what `text` marks as its final answer, or else all of it."""
    text = _NEXT_QUESTION.split(text, maxsplit=1)[0]
    if "</" in text and (tagged := _ANSWER_TAG.findall(text)):
        text = tagged[-1]
    return extract_final_answer(text)


def _compare_texts(reply: str, expected: str, question: str) -> bool | _FormulaPair:
    answer = _extract_answer(reply)
    is_marked = answer != _NEXT_QUESTION.split(reply, maxsplit=1)[0].strip()
    if _strip_spacing(answer) == _strip_spacing(expected):
        return True
    if quantity := numbers.parse_quantity(expected):
        if (is_marked or " " not in answer) and numbers.is_formula(answer) and not re.search(r"\b[a-z]{3,} ", answer):
            return len(answer) <= MAX_FORMULA_CHARACTERS and _FormulaPair(str(quantity.value), answer)
        stated = numbers.find_stated_quantity(answer, question, is_marked=is_marked)
        return stated is not None and stated.matches(quantity)
    answer, expected = _LATEX_TEXT.sub(r"\1", answer), _LATEX_TEXT.sub(r"\1", expected)
    if _is_expression(expected):
        return not statements.has_negation(answer) and _FormulaPair(expected.strip("$"), answer)
    if not expected:
        return False
    return statements.is_same_text(answer, expected) or statements.states_answer(answer, expected, question)


def _strip_spacing(text: str) -> str:
    return _SPACE_BESIDE_SYMBOL.sub("", text.strip(" $"))


def _is_expression(text: str) -> bool:
    if len(text) > MAX_FORMULA_CHARACTERS or _DATE_OR_PHONE.search(text):
        return False
    if re.search(r"\^|(?<!:)\\[a-z{]", text):
        return len(re.findall(r"(?<![\\\w])[A-Za-z]{3,} ", text)) < 3  # Prose that holds a formula is text.
    return bool(_EXPRESSION.fullmatch(text.strip("$")) and _OPERATION.search(text))
