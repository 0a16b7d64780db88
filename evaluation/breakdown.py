"""A rubric run's pass rate by criterion and by kept column, and the confusion matrix of its labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from evaluation.statistics import compute_wilson_interval

Item = dict[str, Any]
MAX_COLUMN_VALUES = 50  # listed for one column, the most frequent first
MAX_LABELS, MAX_LABEL_CHARACTERS = 200, 60
OTHER_LABEL = "(other)"  # an answer that is none of the labels
_LABEL_PADDING = " \t\r\n.!\"'`*"


def summarize_criteria(items: Sequence[Item]) -> dict[str, dict[str, Any]]:
    """Return each criterion's pass rate on the scored items that it applies to, and its count of missing judgments."""
    outcomes: dict[str, list[bool]] = defaultdict(list)
    missing_counts: Counter[str] = Counter()
    for item in items:
        for name, passed in item.get("criteria", {}).items():
            missing_counts[name] += passed is None
            if passed is not None and item["score"] is not None:
                outcomes[name].append(passed)
    return {name: _estimate_rate(outcomes[name]) | {"missing": count} for name, count in missing_counts.items()}


def summarize_columns(items: Sequence[Item]) -> dict[str, list[dict[str, Any]]]:
    """Return the pass rate for each value of each column, worst first. A column of unique ids is left out."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for item in items:
        for name, value in item.get("columns", {}).items():
            scores[name][value].append(item["score"])
    columns = {}
    for name, by_value in scores.items():
        if len(by_value) > MAX_COLUMN_VALUES and all(len(group) == 1 for group in by_value.values()):
            continue
        frequent = sorted(by_value.items(), key=lambda entry: -len(entry[1]))[:MAX_COLUMN_VALUES]
        rows = [{"value": value, **_estimate_rate(group)} for value, group in frequent]
        columns[name] = sorted(rows, key=lambda row: row["score"])
    return columns


def compute_confusion(items: Sequence[Item]) -> dict[str, dict[str, int]] | None:
    """Return {expected label: {predicted label: count}}, or None if the expected answers are not a set of labels."""
    expected = [item["expected"].strip() for item in items]
    labels = {_normalize_label(label): label for label in sorted(set(expected))}
    is_label = [0 < len(label) <= MAX_LABEL_CHARACTERS and "\n" not in label for label in expected]
    if not all(is_label) or len(labels) > MAX_LABELS or len(labels) == len(items):
        return None
    counts: dict[str, Counter[str]] = {label: Counter() for label in labels.values()}
    for item, text in zip(items, expected, strict=True):
        label = labels[_normalize_label(text)]
        predicted = label if item.get("matches_expected") else labels.get(_normalize_label(item["answer"]), OTHER_LABEL)
        counts[label][predicted] += 1
    return {label: dict(row) for label, row in counts.items()}


def _normalize_label(text: str) -> str:
    return text.strip(_LABEL_PADDING).casefold()


def _estimate_rate(outcomes: Sequence[float]) -> dict[str, Any]:
    if not outcomes:
        return {"count": 0, "score": None, "interval": [None, None]}
    rate = compute_wilson_interval(fmean(outcomes), len(outcomes))
    return {"count": len(outcomes), "score": rate.value, "interval": [rate.low, rate.high]}
