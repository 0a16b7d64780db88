"""The fields and annotations of a record that Argilla 1 or 2 exported."""

from collections.abc import Iterator

from webapp.datasets.formats.annotations import Annotation, filter_objects, normalize_columns
from webapp.datasets.formats.base import Fields
from webapp.datasets.formats.values import decode_cell


def is_export(row: Fields) -> bool:
    is_nested = isinstance(row.get("fields"), dict) and isinstance(row.get("responses"), dict)
    return is_nested or any(name.endswith(("_responses_users", "_suggestion_metadata")) for name in row)


def parse_record(row: Fields) -> tuple[Fields, list[Annotation]]:
    if isinstance(row.get("fields"), dict):
        columns = {name: row[name] for name in row if name not in ("fields", "metadata", "responses")}
        columns |= normalize_columns(row.get("metadata")) | normalize_columns(row["fields"])
        return columns, list(_iter_submitted(normalize_columns(row.get("responses"))))
    columns, answers = dict(row), {}
    for name in row:
        if name.endswith("_responses_users"):  # version 2, flattened
            question = name.removesuffix("_responses_users")
            answers[question] = _pop_responses(columns, question)
        elif name.endswith("_suggestion_metadata"):  # version 1
            question = name.removesuffix("_suggestion_metadata")
            answers[question] = decode_cell(columns.pop(question, None))
    return columns, list(_iter_submitted(answers))


def _pop_responses(columns: Fields, question: str) -> list[Fields]:
    cells = [decode_cell(columns.pop(f"{question}_responses{suffix}", None)) for suffix in ("", "_users", "_status")]
    values, users, statuses = (cell if isinstance(cell, list) else [] for cell in cells)
    responses = zip(values, users, statuses or [None] * len(values), strict=False)
    return [{"value": value, "user_id": user, "status": status} for value, user, status in responses]


def _iter_submitted(answers: Fields) -> Iterator[Annotation]:
    for question, responses in answers.items():
        for response in filter_objects(responses):
            if response.get("status") not in ("discarded", "draft") and response.get("value") is not None:
                yield Annotation(question, response.get("user_id"), response["value"])
