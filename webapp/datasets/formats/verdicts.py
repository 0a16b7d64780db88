"""Reading which of several responses a cell prefers."""

import re
from typing import Any

from webapp.datasets.formats.base import (
    BadRowError,
    Fields,
    UnrecognizedFormatError,
    format_value,
    normalize_column_name,
)
from webapp.datasets.formats.values import YES, find_column, parse_number, to_keyword

WINNER = ("winner", "better_response_id", "preference")
ONE_HOT = {"winner_model_a": "a", "winner_model_b": "b", "winner_tie": "tie"}  # LMArena's tables on Kaggle
GRADED = ("overall_preference", "preference_strength")  # HelpSteer: below 0 the first is better, above 0 the second
VERDICTS = (*WINNER, *ONE_HOT, *GRADED)
SIDE_INDICES = {"left": 0, "first": 0, "right": 1, "second": 1}

SIDE_NOUN = "model|response|answer|output|completion|reply|system|generation|candidate|assistant|summary"
_SIDE = re.compile(rf"(?:(?:{SIDE_NOUN})_?)?([0-9]{{1,2}}|[a-i]|{'|'.join(SIDE_INDICES)})(?:_(?:{SIDE_NOUN}))?")
# The words around a side in a graded verdict, such as "b-is-slightly-better" or "Strongly prefer A".
_GRADE_WORDS = {
    "is", "the", "better", "best", "wins", "prefer", "preferred", "slightly", "slight", "somewhat", "marginally",
    "negligibly", "moderately", "much", "far", "significantly", "strongly", "strong", "clearly", "definitely",
}  # fmt: skip
_COMPARISON = re.compile(r"\s*(\w+)\s*(>+|<+|=+)\s*(\w+)\s*")  # A>>B
_TIE = re.compile(
    r"tied?|draw|equal|(?:about_)?(?:the_)?same|no_preference|a_b|(?:tie_)?(?:both|equally)(?:_are)?(?:_?good)?"
)
_BAD_TIE = re.compile(r"neither|(?:tie_)?(?:both|equally)(?:_are)?_?bad")


def parse_winner(row: Fields, suffixes: list[str]) -> tuple[int | None, bool]:
    """Return the index of the best response or None for a tie, and whether all responses are bad."""
    name, verdict = _read_verdict_cell(row)
    if (index := find_winner_index(verdict, suffixes)) is not None and not str(verdict).startswith("-"):
        return index, False
    if tie := find_tie(verdict):
        return None, tie == "both_bad"
    if normalize_verdict(verdict) == "0":
        raise UnrecognizedFormatError(
            f"The column {name} holds 0, which may mean the first response, the second or a tie.",
            "Say what 0, 1, ... mean with --label-names, as in first,second or tie,first,second.",
        )
    if verdict in (None, ""):
        raise BadRowError(f"{name or 'winner'} is missing")
    raise BadRowError(f"{name} is {format_value(verdict)}, which names neither a response nor a tie")


def find_winner_index(verdict: Any, suffixes: list[str]) -> int | None:
    """Return which response `verdict` names: by its column's suffix, else by its position from 1 or from A."""
    side = _find_side(verdict)
    if side in SIDE_INDICES:
        return SIDE_INDICES[side] if len(suffixes) == 2 else None
    for spelling in suffixes, list("123456789"), list("abcdefghi"):
        if side in spelling[: len(suffixes)]:
            return spelling.index(side)
        if side.isdigit() and suffixes[0].isdigit():
            break
    return None


def find_tie(verdict: Any) -> str:
    """Return "tie", "both_bad", or "" if `verdict` is no tie."""
    word = normalize_verdict(verdict)
    if _BAD_TIE.fullmatch(word):
        return "both_bad"
    return "tie" if _TIE.fullmatch(word) and (word != "a_b" or "=" in verdict) else ""


def normalize_verdict(verdict: Any) -> str:
    return normalize_column_name(str(verdict)[:100].removesuffix(".0"))


def is_verdict(value: Any) -> bool:
    return bool(_find_side(value) or find_tie(value))


def _find_side(verdict: Any) -> str:
    """Return the number, letter or word by which `verdict` names its winner, or ""."""
    if comparison := _COMPARISON.fullmatch(str(verdict)[:100]):
        verdict = {">": comparison[1], "<": comparison[3], "=": ""}[comparison[2][0]]
    words = [word for word in normalize_verdict(verdict).split("_") if word not in _GRADE_WORDS]
    match = _SIDE.fullmatch("_".join(words))
    return match[1] if match else ""


def _read_verdict_cell(row: Fields) -> tuple[str, Any]:
    name = find_column(row, VERDICTS)
    if name in ONE_HOT:
        marked = [side for column, side in ONE_HOT.items() if to_keyword(row.get(column)) in YES]
        return "the winner", marked[0] if len(marked) == 1 else None
    if name in GRADED:
        grade = parse_number(row[name], name)
        return name, "left" if grade < 0 else "right" if grade > 0 else "tie"
    return name, row.get(name)
