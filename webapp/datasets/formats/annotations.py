"""Several annotators' answers to one task, merged into the columns that the other readers know.

Each question becomes a column, with the answer that most annotators gave or the mean of their numbers. A choice between
responses becomes `winner`, and a ranking the mean ranks `rank_1`, `rank_2`, .... `annotations` keeps every answer.
"""

from collections import Counter, defaultdict
from collections.abc import Set
from statistics import fmean
from typing import Any, NamedTuple

from webapp.datasets.formats.base import Fields, normalize_column_name
from webapp.datasets.formats.conversations import PROMPT, RESPONSE
from webapp.datasets.formats.side_by_side import find_numbered_columns, get_column_suffix
from webapp.datasets.formats.values import decode_cell, find_column
from webapp.datasets.formats.verdicts import WINNER, find_tie, find_winner_index

DRAFT_SUFFIX = "_draft"  # of the column that keeps a field's value after annotators have replaced it


class Annotation(NamedTuple):
    question: str
    annotator: Any
    value: Any
    is_choice: bool = False  # picked from options, not written


def merge_annotations(columns: Fields, annotations: list[Annotation]) -> Fields:
    """Return the task's `columns` with the consensus of its `annotations`."""
    by_question: dict[str, list[Annotation]] = defaultdict(list)
    for annotation in annotations:
        by_question[normalize_column_name(annotation.question)].append(annotation)
    for question, answers in by_question.items():
        values = [answer.value for answer in answers]
        is_decided = find_column(columns, WINNER) or any(name.startswith("rank_") for name in columns)
        if not is_decided and (preference := _compute_mean_ranks(columns, values) or find_winner(columns, values)):
            columns |= preference
        elif question not in columns:
            columns[question] = _compute_consensus(values)
        elif question in (*PROMPT, *RESPONSE) and (answers[0].is_choice or not isinstance(values[0], str)):
            columns[f"{question}_answer"] = _compute_consensus(values)  # a rating of the field, not a rewrite
        else:
            columns |= {question + DRAFT_SUFFIX: columns[question], question: _compute_consensus(values)}
    listed = [{"question": item.question, "annotator": item.annotator, "value": item.value} for item in annotations]
    return columns | {"annotations": listed}


def filter_objects(value: Any) -> list[Fields]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def normalize_columns(fields: Any) -> Fields:
    return {normalize_column_name(key): value for key, value in fields.items()} if isinstance(fields, dict) else {}


def find_winner(columns: Fields, values: list[Any]) -> Fields:
    """Return {"winner": ...} if each of `values` picks a response or a tie. A bare number may be a rating."""
    suffixes = [get_column_suffix(name) for name in find_numbered_columns(columns)]
    if not suffixes and not any(value in ("left", "right") for value in values):
        return {}
    suffixes = suffixes or ["1", "2"]
    picks: list[str] = []
    for value in values:
        if not isinstance(value, str) or value.strip().isdigit():
            return {}
        index = find_winner_index(value, suffixes)
        pick = suffixes[index] if index is not None else "tie" if value == "none" else find_tie(value)
        if not pick:
            return {}
        picks.append(pick)
    return {"winner": _find_majority(picks, "tie")}


def _parse_ranks(value: Any) -> dict[str, float]:
    """Return ranks by name, from a list of names, a list of {"value", "rank"}, or the same as two lists."""
    if isinstance(value, dict) and isinstance(value.get("value"), list) and isinstance(value.get("rank"), list):
        value = [{"value": name, "rank": rank} for name, rank in zip(value["value"], value["rank"], strict=False)]
    if not isinstance(value, list) or len(value) < 2:
        return {}
    ranks: dict[str, float] = {}
    for index, entry in enumerate(value, 1):
        item = entry if isinstance(entry, dict) else {"value": entry}
        rank = item.get("rank")
        ranks[normalize_column_name(str(item.get("value")))] = rank if isinstance(rank, int) else index
    return ranks


def _compute_mean_ranks(columns: Fields, values: list[Any]) -> Fields:
    """A ranking names numbered columns, other columns, or the items of a list by their ids."""
    rankings = list(filter(None, map(_parse_ranks, values)))
    if not rankings or any(ranks.keys() != rankings[0].keys() for ranks in rankings):
        return {}
    means = {name: fmean(ranks[name] for ranks in rankings) for name in sorted(rankings[0])}
    if suffixes := [get_column_suffix(name) for name in find_numbered_columns(columns)]:
        means_by_index = {find_winner_index(name, suffixes): mean for name, mean in means.items()}
        if means_by_index.keys() != set(range(len(suffixes))):
            return {}
        return {f"rank_{suffix}": means_by_index[index] for index, suffix in enumerate(suffixes)}
    names_columns = means.keys() <= columns.keys()
    texts = {name: columns.pop(name) for name in means} if names_columns else _pop_items(columns, means.keys())
    flat: Fields = {}
    for number, (name, mean) in enumerate(means.items() if texts else (), 1):
        flat |= {f"response_{number}": texts[name], f"rank_{number}": mean}
    return flat


def _pop_items(columns: Fields, ids: Set[str]) -> Fields:
    """Remove the column that lists the items with these ids, and return their texts by id."""
    for name, cell in columns.items():
        items = normalize_columns({str(item.get("id")): item for item in filter_objects(decode_cell(cell))})
        if ids <= items.keys():
            del columns[name]
            return {key: item.get(find_column(item, ("body", "text", "html", "title"))) for key, item in items.items()}
    return {}


def _find_majority(values: list[str], on_split_vote: str | None) -> str | None:
    (leader, max_count), *others = Counter(values).most_common(2)
    return on_split_vote if others and others[0][1] == max_count else leader


def _compute_consensus(values: list[Any]) -> Any:
    """A label that the annotators split on has no value. Of texts that they wrote, the first stands for all."""
    if len(values) > 1 and all(type(value) in (int, float) for value in values):
        return fmean(values)
    if all(isinstance(value, str) for value in values):
        is_label = all(len(value.split()) == 1 for value in values)
        return _find_majority(values, None if is_label else values[0])
    return values[0]
