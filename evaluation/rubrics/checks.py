"""The criteria that code decides. Each check takes a batch of cases and gives one outcome for each."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import regex

from evaluation.languages import LANGUAGE_NAMES
from evaluation.rubrics.schema import Criterion, Rubric
from evaluation.scoring import json_values, programs
from evaluation.scoring.expected import decode_cell, get_column, get_expected, get_schema, match_expected
from inference.errors import Refused
from inference.messages import Message, extract_reasoning
from inference.passages import get_passages
from training.records import Record

REGEX_TIMEOUT_SECONDS = 1
MIN_LANGUAGE_ODDS = 0.3  # against the likeliest language, since a short reply fits several
_UNSPACED_CHARACTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_PASSAGES_INPUT = "retrieved passages in its prompt"
_ANY_CONTAINER = {"type": ["object", "array"]}


class ReplyCase(NamedTuple):
    record: Record
    reply: Message
    text: str  # the answer and its tool calls, without reasoning


class CheckOutcome(NamedTuple):
    holds: bool | None  # None: the check could not be decided
    detail: str = ""


_TRUE, _FALSE = CheckOutcome(True), CheckOutcome(False)


def run_check(criterion: Criterion, cases: Sequence[ReplyCase]) -> list[CheckOutcome]:
    return _CHECKS[criterion.kind](getattr(criterion, criterion.kind), cases) if cases else []


def check_requirements(rubric: Rubric) -> None:
    """Raise Unsupported if `rubric` runs unit tests and this machine has no working sandbox."""
    if any(criterion.tests for criterion in rubric.criteria):
        programs.require_sandbox()


def is_scorable(rubric: Rubric, record: Record, *, may_retrieve: bool = False) -> bool:
    """Return whether `record` holds what at least one criterion needs. With `may_retrieve`, passages can come later."""
    acceptable = ("", _PASSAGES_INPUT) if may_retrieve else ("",)
    return any(find_missing_input(criterion, record) in acceptable for criterion in rubric.criteria)


def find_missing_input(criterion: Criterion, record: Record) -> str:
    """Return what `criterion` needs from `record` and does not find there, or an empty string."""
    if (criterion.matches_expected or criterion.with_expected) and not get_expected(record):
        return "an `answer` column or a reference response"
    if criterion.tests is True and not _build_tests(record):
        return "a `tests`, `test` or `test_list` column of Python assertions"
    if criterion.json_schema is True and not json_values.compile_schema(get_schema(record) or _ANY_CONTAINER):
        return "a valid JSON schema in its `schema` column, or no such column, for any object or array"
    if criterion.with_passages and not get_passages(record.context):
        return _PASSAGES_INPUT
    return ""


def _fold(text: str) -> str:
    return " ".join(text.casefold().replace("’", "'").split())


def _check_contains(phrase: str, cases: Sequence[ReplyCase]) -> list[CheckOutcome]:
    phrase = _fold(phrase)
    return [_TRUE if phrase in _fold(case.text) else _FALSE for case in cases]


def _check_not_contains(phrase: str, cases: Sequence[ReplyCase]) -> list[CheckOutcome]:
    return [_FALSE if outcome.holds else _TRUE for outcome in _check_contains(phrase, cases)]


def _check_regex(pattern: str, cases: Sequence[ReplyCase]) -> list[CheckOutcome]:
    compiled = regex.compile(pattern)
    try:
        return [_TRUE if compiled.search(case.text, timeout=REGEX_TIMEOUT_SECONDS) else _FALSE for case in cases]
    except TimeoutError:
        raise Refused(f"The regex {pattern[:100]} took over {REGEX_TIMEOUT_SECONDS} s on one reply.") from None


def _count_words(text: str) -> int:
    """Count runs between white space. A Chinese or Japanese character is a word."""
    return len((text if text.isascii() else _UNSPACED_CHARACTER.sub(" x ", text)).split())


def _check_max_words(limit: int, cases: Sequence[ReplyCase]) -> list[CheckOutcome]:
    counts = (_count_words(case.text) for case in cases)
    return [CheckOutcome(count <= limit, f"{count:,} words") for count in counts]


@cache
def _load_language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(list(LANGUAGE_NAMES))
    return identifier


def _check_language(code: str, cases: Sequence[ReplyCase]) -> list[CheckOutcome]:
    def check(text: str) -> CheckOutcome:
        if not any(map(str.isalpha, text)):
            return CheckOutcome(False, "no letters")
        ranking = _load_language_identifier().rank(text[:1000])
        is_plausible = dict(ranking)[code] >= MIN_LANGUAGE_ODDS * ranking[0][1]
        return _TRUE if is_plausible else CheckOutcome(False, LANGUAGE_NAMES[ranking[0][0]])

    return [check(case.text) for case in cases]


def _check_json_schema(schema: Any, cases: Sequence[ReplyCase]) -> list[CheckOutcome]:
    from referencing.exceptions import Unresolvable  # It is slow to import.

    fixed_validator = json_values.compile_schema(schema)

    def check(case: ReplyCase) -> CheckOutcome:
        validator = fixed_validator or json_values.compile_schema(get_schema(case.record) or _ANY_CONTAINER)
        assert validator  # `find_missing_input` has excluded a record whose schema is invalid.
        value = json_values.parse_json(extract_reasoning(case.reply)["content"])
        if value is json_values.NOT_JSON:
            return CheckOutcome(False, "not JSON")
        try:
            error = next(iter(validator.iter_errors(value)), None)
        except RecursionError:
            return CheckOutcome(False, "nested too deeply")
        except Unresolvable as unresolved:
            raise Refused(f"A JSON schema refers to {unresolved.ref[:100]}, which is not part of it.") from unresolved
        return _TRUE if error is None else CheckOutcome(False, error.message[:200])

    return [check(case) for case in cases]


def _check_expected(_: bool, cases: Sequence[ReplyCase]) -> list[CheckOutcome]:
    outcomes = {True: _TRUE, False: _FALSE, None: CheckOutcome(None, "comparing formulas needs bubblewrap")}
    return [outcomes[is_match] for is_match in match_expected([(case.record, case.reply) for case in cases])]


def _build_tests(record: Record) -> str:
    """Return the record's unit tests as a program, from columns in HumanEval's or MBPP's layout."""

    def get_code(*names: str) -> str:
        value = decode_cell(get_column(record, *names)) or ""
        return "\n".join(map(str, value)) if isinstance(value, list) else str(value)

    tests, entry_point = get_code("tests", "test", "test_list", "unit_tests"), get_code("entry_point")
    if not tests:
        return ""
    call = f"check({entry_point})" if entry_point and "def check(" in tests else ""
    return "\n".join([get_code("test_setup_code", "test_imports"), tests, call])


def _check_tests(tests: Any, cases: Sequence[ReplyCase]) -> list[CheckOutcome]:
    def build_program(case: ReplyCase) -> str:
        test_code = _build_tests(case.record) if tests is True else tests
        # Tests in pytest's style only define functions, which would pass anything.
        calls = [f"{name}()" for name in re.findall(r"^def (test\w*)\(\)", test_code, re.MULTILINE)]
        solution = programs.extract_code(extract_reasoning(case.reply)["content"], opened=False)
        return "\n".join([solution, test_code, *calls, ""])

    results = programs.run_all([build_program(case) for case in cases])
    return [_TRUE if result == programs.PASSED else CheckOutcome(False, result) for result in results]


_CHECKS: dict[str, Callable[[Any, Sequence[ReplyCase]], list[CheckOutcome]]] = {
    "contains": _check_contains,
    "not_contains": _check_not_contains,
    "regex": _check_regex,
    "max_words": _check_max_words,
    "language": _check_language,
    "json_schema": _check_json_schema,
    "matches_expected": _check_expected,
    "tests": _check_tests,
}
