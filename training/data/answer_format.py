"""Infers whether a dataset's answers come from a closed set of labels or share a JSON schema. Imports no torch."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from inference.errors import Refused
from training.records import Record

MIN_ANSWERS = 8
MAX_LABELS = 1000
MAX_LABEL_CHARACTERS = 100
MAX_LABEL_WORDS = 8
MIN_MEAN_ANSWERS_PER_LABEL = 3
# The share of answers that occur once estimates how often a new prompt needs an unseen answer (Good, 1953).
MAX_SINGLETON_FRACTION = 0.03
MAX_SCHEMA_DEPTH = 8
MAX_PROPERTIES = 100
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_SPACING = re.compile(rf"({_JSON_STRING})|([,:])|\s+")

# {"labels": [...]}, {"schema": {...}, "compact": bool}, or {} for free text: the form of `ModelSpec.answer_format`.
AnswerFormat = dict[str, Any]


def infer_answer_format(records: Iterable[Record]) -> AnswerFormat:
    """Return the format that every good answer in `records` has. Reading stops at the first answer of free text."""
    answers = []
    for answer in _iter_answers(records):
        if answer is None or not (_is_label(answer) or _parse_json_container(answer) is not None):
            return {}
        answers.append(answer)
    if len(answers) < MIN_ANSWERS:
        return {}
    values = [_parse_json_container(answer) for answer in answers]
    if all(value is not None for value in values):
        is_compact = all(_format_json(answer, is_compact=True) == answer for answer in answers)
        return {"schema": _infer_schema(values, depth=0), "compact": is_compact}
    return {"labels": sorted(set(answers))} if _is_closed_set(answers) else {}


def normalize_answers(record: Record, answer_format: AnswerFormat) -> Record:
    """Return `record` with the white space that constrained decoding gives its answers."""
    responses = []
    for response in record.responses:
        text = response.text.strip()
        if "schema" in answer_format:
            text = _format_json(text, answer_format["compact"])
        responses.append(replace(response, text=text))
    return replace(record, responses=responses)


def check_labels(label_counts: Counter[str]) -> None:
    """Refuse answers that a classifier cannot learn as labels."""
    if len(label_counts) < 2:
        raise Refused(f"A classifier needs at least 2 different labels, and the records have {len(label_counts)}.")
    singleton_count = sum(count == 1 for count in label_counts.values())
    if singleton_count > label_counts.total() / 2:
        raise Refused(
            f"The answers are not labels: {singleton_count:,} of {label_counts.total():,} occur only once. "
            "Give several examples of each label, or use SFT."
        )


def get_label(record: Record) -> str | None:
    """Return the one good answer of `record`, or None if it has none or several."""
    labels = {record.responses[index].text.strip() for index, is_good in record.labels() if is_good}
    return labels.pop() if len(labels) == 1 and "" not in labels else None


def _iter_answers(records: Iterable[Record]) -> Iterator[str | None]:
    """Yield the text of each answer that SFT learns, or None for plain text, a tool call or a truncated answer."""
    for record in records:
        if not record.context or record.tools:
            yield None
        if record.endorses_context:
            yield from (turn["content"].strip() for turn in record.context if turn["role"] == "assistant")
        for index, is_good in record.labels():
            response = record.responses[index]
            if is_good:
                yield response.text.strip() if response.complete and not response.tool_calls else None


def _is_label(text: str) -> bool:
    return 0 < len(text) <= MAX_LABEL_CHARACTERS and len(text.split()) <= MAX_LABEL_WORDS and "\n" not in text


def _is_closed_set(texts: Sequence[str]) -> bool:
    counts = Counter(texts)
    singleton_count = sum(count == 1 for count in counts.values())
    return (
        2 <= len(counts) <= min(MAX_LABELS, len(texts) / MIN_MEAN_ANSWERS_PER_LABEL)
        and singleton_count <= MAX_SINGLETON_FRACTION * len(texts)
        and all(map(_is_label, counts))
    )


def _format_json(text: str, is_compact: bool) -> str:
    """Return JSON `text` with one space after each separator, or none if `is_compact`. Values keep their spelling."""
    space = "" if is_compact else " "
    return _JSON_SPACING.sub(lambda match: match[1] or (match[2] + space if match[2] else ""), text)


def _parse_json_container(text: str) -> dict | list | None:
    if not text.startswith(("{", "[")):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _infer_schema(values: Sequence[Any], depth: int) -> dict[str, Any]:
    """Return a JSON schema that accepts all `values`. Without values, or past MAX_SCHEMA_DEPTH, it accepts anything."""
    if not values or depth > MAX_SCHEMA_DEPTH:
        return {}
    values_by_type: dict[str, list[Any]] = {}
    for value in values:
        values_by_type.setdefault(_JSON_TYPES.get(type(value), "null"), []).append(value)
    if len(values_by_type) > 1:
        return {"anyOf": [_infer_schema(group, depth) for group in values_by_type.values()]}
    [json_type] = values_by_type
    schema: dict[str, Any] = {"type": json_type}
    if json_type == "object":
        schema |= _infer_properties(values, depth)
    elif json_type == "array":
        schema["items"] = _infer_schema([item for value in values for item in value], depth + 1)
    elif json_type == "string" and len(values) >= MIN_ANSWERS and _is_closed_set(values):
        schema["enum"] = sorted(set(values))
    return schema


def _infer_properties(objects: Sequence[dict[str, Any]], depth: int) -> dict[str, Any]:
    """Return the keywords for an object's keys, or none where the keys are data or their order varies.

    Constrained decoding writes properties in the schema's order, so that must be the order that the model learns.
    """
    key_counts = Counter(key for value in objects for key in value)
    singleton_count = sum(count == 1 for count in key_counts.values())
    if not 0 < len(key_counts) <= MAX_PROPERTIES or singleton_count > MAX_SINGLETON_FRACTION * len(objects):
        return {}
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(key_counts, ()))
    for value in objects:
        for previous_key, key in pairwise(value):
            sorter.add(key, previous_key)
    try:
        keys = list(sorter.static_order())
    except CycleError:
        return {}
    properties = {key: _infer_schema([value[key] for value in objects if key in value], depth + 1) for key in keys}
    required = [key for key in keys if key_counts[key] == len(objects)]
    return {"properties": properties, "required": required, "additionalProperties": False}
