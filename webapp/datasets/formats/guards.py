"""Checks on a file's first rows, which stop an import that would lose or misread a preference without a word."""

import re
from collections.abc import Sequence
from typing import Any

from training.records import Record
from webapp.datasets.formats.base import Fields, UnrecognizedFormatError
from webapp.datasets.formats.conversations import RESPONSE
from webapp.datasets.formats.side_by_side import find_numbered_columns
from webapp.datasets.formats.values import find_column, is_blank, to_keyword
from webapp.datasets.formats.verdicts import SIDE_NOUN, WINNER, is_verdict, normalize_verdict

MIN_VOTE_SHARE = 0.9  # of a column's values that name a side, for it to be a column of votes
_VERDICT_NAME = re.compile("prefer|better|best|win|choice|chosen|select|pick|vote|verdict|rank")
_ROW_NUMBER_NAME = re.compile(r"(?:\w+_)?(?:id|idx|index|number|turn|row)|column_1|unnamed_0")
_FIRST_SIDE_COLUMN = re.compile(rf"((?:\w*_)?(?:{SIDE_NOUN}|text)_?)(a|1|left)")
_SECOND_SIDES = {"a": "b", "1": "2", "left": "right"}


def check_no_unread_verdict(
    file_name: str, records: Sequence[Record], sample: Sequence[Fields], unused_columns: Sequence[str]
) -> None:
    """Refuse responses that all tie, beside an unused column that looks like a verdict."""
    if any(response.rank for record in records for response in record.responses):
        return
    for column in unused_columns:
        if _can_hold_winner(column, [row.get(column) for row in sample]):
            raise UnrecognizedFormatError(
                f"{file_name} has responses side by side, and its column {column} may say which is better.",
                f"If it does, add --map winner={column}. If the responses are not ranked, add --unranked.",
            )


def _can_hold_winner(name: str, values: list[Any]) -> bool:
    if _VERDICT_NAME.search(name):
        return True
    distinct = {str(value) for value in values if not is_blank(value)}
    are_sides = all(is_verdict(value) or to_keyword(value) in ("true", "false") for value in distinct)
    max_count = 4 if any(value[0].isdigit() for value in distinct) else 12  # A graded verdict has more spellings.
    return 0 < len(distinct) <= max_count and are_sides and not _ROW_NUMBER_NAME.fullmatch(name)


def check_answers_are_no_votes(file_name: str, sample: Sequence[Fields]) -> None:
    """Refuse an answer column whose values only name one of two other columns."""
    name = find_column(sample[0], RESPONSE)
    matches = filter(None, map(_FIRST_SIDE_COLUMN.fullmatch, sample[0]))
    pairs = [(match[0], match[1] + _SECOND_SIDES[match[2]]) for match in matches]
    pairs = [(first, second) for first, second in pairs if second in sample[0]]
    values = [row[name] for row in sample if not is_blank(row.get(name))]
    if not pairs or not values or sum(map(is_verdict, values)) < MIN_VOTE_SHARE * len(values):
        return
    # Of system_a and generation_a, the longer holds the response and the other its model.
    first, second = max(pairs, key=lambda pair: sum(len(str(row.get(pair[0]))) for row in sample))
    raise UnrecognizedFormatError(
        f"The column {name} of {file_name} seems to hold votes between {first} and {second}, not answers.",
        f"If it does, add --map response_a={first} --map response_b={second} --map winner={name}. "
        f"If it holds answers, add --map response={name}.",
    )


def check_winner_is_no_scale(sample: Sequence[Fields]) -> None:
    """Refuse a verdict on a scale such as 1 to 7, whose 1 and 2 would be read as the first and second response."""
    name = find_column(sample[0], WINNER)
    response_count = max(len(find_numbered_columns(row)) for row in sample)
    words = {normalize_verdict(row.get(name)) for row in sample}
    beyond = sorted(word for word in words if word.isdecimal() and len(word) < 3 and int(word) > response_count)
    if len(beyond) > 1:
        raise UnrecognizedFormatError(
            f"The column {name} holds {', '.join(beyond)}, so it is a scale, for there are {response_count} responses.",
            "Say what 0, 1, ... mean with --label-names, as in tie,first,first,tie,second,second for 1 to 5.",
        )
