"""Tables with one scored output per row, which become one ranking per source."""

import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from statistics import fmean
from typing import NamedTuple

import orjson

from training.records import Record
from webapp.datasets.formats import base, conversations
from webapp.datasets.formats.base import BadRowError, Fields, ImportOptions, Row, Skipped, format_value
from webapp.datasets.formats.languages import get_language_pair
from webapp.datasets.formats.values import (
    find_column,
    parse_number,
    parse_numbers,
    parse_optional_text,
    parse_text,
    rank_by_score,
    to_keyword,
)

SOURCE = ("source", "src", "original", "source_text")
OUTPUT = ("output", "mt", "translation", "hypothesis", "hyp", "target", *conversations.RESPONSE)
HIGHER = ("score", "z_mean", "z_score", "da", "da_score", "human_score", "qe", "qe_score", "comet", "cometkiwi")
LOWER = ("rank", "hter", "ter", "metricx", "errors", "penalty")
SCORE = (*HIGHER, "comet_score", "bleurt", "chrf", "rating", "quality", "mean", *LOWER)
SYSTEM = ("system", "model", "system_name", "engine")
# The weights of Freitag et al., "Experts, Errors, and Context" (2021).
SEVERITIES = {"no-error": 0, "no_error": 0, "no error": 0, "neutral": 0, "minor": 1, "major": 5, "critical": 5}
MINOR_PUNCTUATION, NON_TRANSLATION = 0.1, 25


class ScoredRow(NamedTuple):
    prompt: str
    segment: str  # tells apart equal sources that were judged separately
    output: str
    system: str
    rater: str  # One rater's scores of one output add up. With no rater, each row is an opinion of its own.
    score: float | str  # a cell is read together with the others of its ranking
    sign: int
    unused: bytes = b"{}"  # the row's other columns, as JSON


def _build_translation_prompt(source: str, row: Fields, options: ImportOptions) -> str:
    origin, target = get_language_pair(row, options)
    request = "Translate this text" + (f" from {origin}" if origin else "") + (f" into {target}" if target else "")
    return f"{request}.\n\n{source}"


def parse_mqm(row: Fields, options: ImportOptions) -> ScoredRow:
    """A row is one error that a rater marked, between <v> and </v>."""
    source, target = (re.sub("</?v>", "", parse_text(row.get(name), name)).strip() for name in ("source", "target"))
    severity, category = to_keyword(row.get("severity")), to_keyword(row.get("category"))
    if severity not in SEVERITIES:
        raise BadRowError(f"severity is {format_value(row.get('severity'))}, not major, minor, neutral or no-error")
    penalty: float = SEVERITIES[severity]
    if category.startswith("non-translation"):
        penalty = NON_TRANSLATION
    elif category.startswith("source"):  # a fault of the source is not the translator's
        penalty = 0
    elif severity == "minor" and category == "fluency/punctuation":
        penalty = MINOR_PUNCTUATION
    segment = "/".join(to_keyword(row.get(name)) for name in ("doc", "seg_id", "globalsegid"))
    system = parse_optional_text(row.get("system"), "system").strip()
    prompt = _build_translation_prompt(source, row, options)
    return ScoredRow(
        prompt, segment, parse_text(target, "target"), system, to_keyword(row.get("rater")) or "rater", penalty, -1
    )


def parse_scored(row: Fields, options: ImportOptions) -> ScoredRow:
    output, score = find_column(row, OUTPUT) or "output", find_column(row, SCORE) or "score"
    if find_column(row, conversations.PROMPT):
        prompt = conversations.parse_context(row)[-1]["content"]
    else:
        source = find_column(row, SOURCE) or "source"
        prompt = _build_translation_prompt(parse_text(row.get(source), source).strip(), row, options)
    sign = -1 if options.lower_is_better or score in LOWER else 1
    system = parse_optional_text(row.get(find_column(row, SYSTEM)), "system").strip()
    answer, cell = parse_text(row.get(output), output), row.get(score)
    value = parse_number(cell, score)
    return ScoredRow(prompt, "", answer, system, "", cell if isinstance(cell, str) else value, sign)


def group_rankings(items: Iterable[tuple[int, ScoredRow] | Skipped]) -> Iterator[Row | Skipped]:
    """A source's rows may lie anywhere in the file, so they are gathered in a temporary database on disk."""
    with closing(sqlite3.connect("")) as spill:
        spill.execute("CREATE TABLE scored (number, prompt, segment, output, system, rater, score, sign, unused)")
        for item in items:
            if isinstance(item, Skipped):
                yield item
            else:
                spill.execute("INSERT INTO scored VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (item[0], *item[1]))
        spill.create_function("composed", 1, partial(unicodedata.normalize, "NFC"))  # é is typed in two ways
        earliest = "MIN(number) OVER (PARTITION BY composed(prompt), segment)"
        query = f"SELECT {earliest} AS first, * FROM scored ORDER BY first, number"
        for first, group in groupby(spill.execute(query), key=lambda row: row[0]):
            rows = [(row[1], ScoredRow(*row[2:])) for row in group]
            try:
                yield Row(first, _build_ranking(rows))
            except BadRowError as problem:
                yield from (Skipped(row, str(problem)) for row, _ in rows)


def _build_ranking(rows: list[tuple[int, ScoredRow]]) -> Record:
    """Equal outputs are merged, and get the mean of the opinions about them."""
    opinions: dict[str, dict[tuple[str, str | int], float]] = defaultdict(lambda: defaultdict(float))
    for (row, item), score in zip(rows, parse_numbers([item.score for _, item in rows], "a score"), strict=True):
        opinions[item.output][item.system, item.rater or row] += item.sign * score
    if len(opinions) < 2:
        raise BadRowError("its source has no other output to rank it against")
    if len(opinions) > base.MAX_RESPONSES:
        raise BadRowError(f"its source has more than {base.MAX_RESPONSES} outputs")
    means = [round(fmean(scores.values()), 9) + 0.0 for scores in opinions.values()]
    responses = [
        replace(conversations.parse_answer(output, "an output"), rank=rank, model=next(iter(scores))[0])
        for (output, scores), rank in zip(opinions.items(), rank_by_score(means), strict=True)
    ]
    return Record(
        [{"role": "user", "content": rows[0][1].prompt}], responses, meta=_merge_unused(rows) | {"scores": means}
    )


def _merge_unused(rows: list[tuple[int, ScoredRow]]) -> Fields:
    """A column's one value, or where the rows of a ranking differ, the list of their values."""
    unused_rows = [orjson.loads(item.unused) for _, item in rows]
    columns = {name: [row.get(name) for row in unused_rows] for name in dict.fromkeys(chain.from_iterable(unused_rows))}
    return {name: values[0] if values.count(values[0]) == len(values) else values for name, values in columns.items()}
