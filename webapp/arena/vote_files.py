"""Votes from a file in the shape of LMArena (model_a, model_b, winner) or of Evalica (left, right, winner)."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evaluation.ratings import PairOutcome
from inference.errors import Refused
from webapp.datasets.formats import Skipped, tables

SIDES = (("model_a", "model_b"), ("left", "right"))
COLUMNS = (*SIDES[0], *SIDES[1], "winner")
SCORES = {"modela": 1.0, "left": 1.0, "modelb": 0.0, "right": 0.0}
SCORES |= dict.fromkeys(("tie", "tiebothbad", "bothbad", "draw"), 0.5)
LETTERS = {"a": 1.0, "b": 0.0}  # tried after the models' own names, which may be "a" and "b"


def read_votes(path: Path) -> tuple[list[PairOutcome], Counter[str]]:
    """The votes, and how many rows were left out for each reason. A row that makes no sense is refused."""
    votes: Counter[tuple[str, str, float]] = Counter()
    skipped_counts: Counter[str] = Counter()
    for item in tables.read_rows(path, COLUMNS):
        if isinstance(item, Skipped):
            if "repeats the header" in item.reason:
                continue
            raise Refused(f"Row {item.row} of {path.name} {item.reason.rstrip('.')}.")
        number, fields = item
        try:
            vote = _parse_vote(fields)
        except ValueError as error:
            raise Refused(f"Row {number} of {path.name} {error}.") from None
        if isinstance(vote, str):
            skipped_counts[vote] += 1
        else:
            votes[vote] += 1
    if not votes:
        reasons = "".join(f" Left out: {count:,} {reason}." for reason, count in skipped_counts.items())
        raise Refused(f"{path.name} holds no votes.{reasons}")
    return [PairOutcome(*vote, count) for vote, count in sorted(votes.items())], skipped_counts


def _parse_vote(fields: Mapping[str, Any]) -> tuple[str, str, float] | str:
    """The two models and the first one's score, or why the row is no vote."""
    sides = next((pair for pair in SIDES if pair[0] in fields and pair[1] in fields), None)
    if sides is None or "winner" not in fields:
        column_names = ", ".join(list(fields)[:12])[:200]
        raise ValueError(f"needs model_a, model_b and winner, or left, right and winner. It has: {column_names}")
    a, b, winner = (_get_text_field(fields, name) for name in (*sides, "winner"))
    if not winner:
        return "with no winner"
    if not (a and b):
        raise ValueError(f"has no model under {sides[bool(a)]}")
    if a == b:
        return "of a model against itself"
    if _get_text_field(fields, "anony").lower() in ("false", "0"):
        return "in which the names were shown"
    word = re.sub(r"[\W_]", "", winner.lower())
    score = SCORES.get(word, {a: 1.0, b: 0.0}.get(winner, LETTERS.get(word)))
    if score is None:
        raise ValueError(f"has the winner {winner[:60]!r}. Use {sides[0]}, {sides[1]}, tie or the model's name")
    return a, b, score


def _get_text_field(fields: Mapping[str, Any], name: str) -> str:
    value = fields.get(name)
    if isinstance(value, dict | list):
        raise ValueError(f"has a list or an object under {name}, where a word belongs")
    return "" if value is None else " ".join(str(value).split())
