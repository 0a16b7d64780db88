"""The fields and annotations of a task that Label Studio exported as JSON, JSON-MIN or CSV.

JSON has one object for each task. JSON-MIN and CSV have one row for each annotation, those of a task in a row. In them
a lone choice or text is a bare string, which cannot be told from a field by its form.
"""

import re
from collections.abc import Sequence
from typing import Any

from webapp.datasets.formats import spreadsheet
from webapp.datasets.formats.annotations import Annotation, filter_objects, find_winner, normalize_columns
from webapp.datasets.formats.base import Fields, UnrecognizedFormatError, normalize_column_name
from webapp.datasets.formats.conversations import PROMPT
from webapp.datasets.formats.side_by_side import find_numbered_columns
from webapp.datasets.formats.values import decode_cell, find_column, is_blank

RESULT_KEYS = ("selected", "ranker", "choices", "rating", "number")
# The columns that describe an annotation, and their names in a record. `history` would be read as earlier turns.
ANNOTATION_COLUMNS = {name: name for name in ("annotator", "annotation_id", "created_at", "updated_at", "lead_time")}
ANNOTATION_COLUMNS["history"] = "annotation_history"
UNSORTED_BUCKET = "_"
_BAD_BUCKET = re.compile(r"bad|bias|irrelevant|reject|wrong|incorrect|negative|harm|worst|toxic|^(?:not?n?_|un)")
_GOOD_BUCKET = re.compile(r"good|best|relevant|accept|approve|chosen|correct|positive|helpful|prefer|top")
_SIDE_COLUMN = re.compile(r".*(?:_[a-i]|[0-9])")


def is_export(row: Fields) -> bool:
    return is_flat(row) or (isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list))


def is_flat(row: Fields) -> bool:
    return "annotation_id" in row and "annotator" in row


def is_annotated(row: Fields) -> bool:
    annotations = filter_objects(row.get("annotations"))
    return not is_blank(row.get("annotation_id")) or any(not entry.get("was_cancelled") for entry in annotations)


def is_same_task(first: Fields, second: Fields) -> bool:
    """Whether two flat rows annotate one task. Ids repeat where several exports were joined, so prompts count too."""
    if not (is_flat(first) and is_flat(second)) or is_blank(first.get("id")):
        return False
    prompt = find_column(first, (*(f"data_{name}" for name in PROMPT), *PROMPT))
    return all(first.get(name) == second.get(name) for name in ("id", prompt))


def parse_task(rows: list[Fields], bucket_order: Sequence[str]) -> tuple[Fields, list[Annotation]]:
    """`rows` is one JSON task, or all flat rows of one. `bucket_order` names a ranker's buckets from best to worst."""
    task = rows[0]
    if not isinstance(task.get("data"), dict):
        return _parse_flat_rows(rows, bucket_order)
    annotations = []
    for annotation in filter_objects(task.get("annotations")):
        completed_by = annotation.get("completed_by")
        annotator = completed_by.get("id") if isinstance(completed_by, dict) else completed_by
        for result in [] if annotation.get("was_cancelled") else filter_objects(annotation.get("result")):
            result_value = normalize_columns(result.get("value"))
            value = _unwrap_result(result_value, bucket_order)
            annotations.append(Annotation(str(result.get("from_name")), annotator, value, "text" not in result_value))
    return {"id": task.get("id")} | normalize_columns(task.get("meta")) | normalize_columns(task["data"]), annotations


def unescape_cells(row: Fields) -> Fields:
    """Remove the apostrophe that keeps a spreadsheet from running a CSV cell as a formula."""
    return {name: spreadsheet.unescape(cell) if isinstance(cell, str) else cell for name, cell in row.items()}


def _parse_flat_rows(rows: list[Fields], bucket_order: Sequence[str]) -> tuple[Fields, list[Annotation]]:
    annotated = list(filter(is_annotated, rows))
    columns = {name: cell for row in reversed(rows) for name, cell in row.items() if name not in ANNOTATION_COLUMNS}
    results = {name: [_parse_cell(row.get(name), bucket_order) for row in annotated] for name in columns}
    questions = [
        name
        for name, values in results.items()
        # A question's cell holds a result that had to be unwrapped, or differs between annotators.
        if any(value != row.get(name) or value != values[0] for value, row in zip(values, annotated, strict=True))
    ]
    if not any(find_winner(columns, _drop_blanks(results[name])) for name in questions):
        questions += _find_unanimous_choice(columns, results)
    annotations = [
        Annotation(name, row.get("annotator"), value)
        for name in questions
        for row, value in zip(annotated, results[name], strict=True)
        if not is_blank(value)
    ]
    fields = {name: cell for name, cell in columns.items() if name not in questions}
    for name, kept_name in ANNOTATION_COLUMNS.items():
        if values := [row[name] for row in annotated if not is_blank(row.get(name))]:
            fields[kept_name] = values if len(annotated) > 1 else values[0]
    return fields, annotations


def _drop_blanks(values: list[Any]) -> list[Any]:
    return [value for value in values if not is_blank(value)] or [None]


def _find_unanimous_choice(columns: Fields, results: dict[str, list[Any]]) -> list[str]:
    """Return the one column whose value names a response, if there is exactly one."""
    if len(find_numbered_columns(columns)) < 2:
        return []
    names = [name for name in results if name not in (*PROMPT, "id") and not _SIDE_COLUMN.fullmatch(name)]
    choices = [name for name in names if find_winner(columns, _drop_blanks(results[name]))]
    return choices if len(choices) == 1 else []


def _parse_cell(cell: Any, bucket_order: Sequence[str]) -> Any:
    """Return the value of the result that a flat row's `cell` holds. Any other cell is returned as it is."""
    value = decode_cell(cell)
    results = filter_objects(value if isinstance(value, list) else [value])
    if results and "id" not in results[0] and find_column(results[0], RESULT_KEYS):
        return _unwrap_result(results[0], bucket_order)
    return cell


def _unwrap_result(result: Fields, bucket_order: Sequence[str]) -> Any:
    """One choice, one text and a ranker's list each come wrapped."""
    key = find_column(result, (*RESULT_KEYS, "text"))
    value = result.get(key, result)
    if key == "ranker" and isinstance(value, dict):
        return _rank_buckets(value, bucket_order)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _rank_buckets(buckets: Fields, bucket_order: Sequence[str]) -> list[Fields]:
    """Return {"value": id, "rank": n} for each item: by its position in a good bucket, and tied in any other."""
    lists = {name: ids for name, ids in buckets.items() if isinstance(ids, list)}
    order = [normalize_column_name(name) for name in bucket_order] or _infer_bucket_order(list(lists))
    if UNSORTED_BUCKET in lists and "" not in order:
        order.append("")
    ranked: list[Fields] = []
    for position, name in enumerate(order):
        ids = next((ids for bucket, ids in lists.items() if normalize_column_name(bucket) == name), [])
        is_ordered = position == 0 and name and not _BAD_BUCKET.search(name)
        first_rank = len(ranked)
        ranked += [{"value": id, "rank": first_rank + (index if is_ordered else 0)} for index, id in enumerate(ids)]
    if len(ranked) != sum(map(len, lists.values())):
        raise _make_bucket_error(list(lists))
    return ranked


def _infer_bucket_order(buckets: list[str]) -> list[str]:
    """The order of a JSON object's keys says nothing, so only a good and a bad name are understood."""
    names = [normalize_column_name(name) for name in buckets if name != UNSORTED_BUCKET]
    bad = [name for name in names if _BAD_BUCKET.search(name)]
    good = [name for name in names if name not in bad and (len(names) == 1 or _GOOD_BUCKET.search(name))]
    if len(good) > 1 or len(bad) > 1 or len(good + bad) < len(names):
        raise _make_bucket_error(buckets)
    return [*good, "", *bad]


def _make_bucket_error(buckets: list[str]) -> UnrecognizedFormatError:
    names = ",".join(name[:40] for name in buckets[:10] if name != UNSORTED_BUCKET)
    return UnrecognizedFormatError(
        f"The ranker has the buckets {names}, and their order is not known.",
        "Give them all from best to worst with --label-names.",
    )
