"""A run as JSON and as CSV."""

import csv
import io
import json
from collections.abc import Iterator
from typing import Any

import orjson

from webapp.datasets.formats.spreadsheet import escape
from webapp.evals.models import Evaluation

_COLUMNS = ("position", "key", "subject", "question", "expected", "answer", "score", "weight")
_PAGE_SIZE = 500


def serialize_score(evaluation: Evaluation) -> dict[str, Any]:
    scores = {name: evaluation.summary.get(name) for name in ("metric", "score", "interval")}
    names = {"evaluation": evaluation.pk, "model": evaluation.model.name, "task": evaluation.settings["task"]}
    verdict = evaluation.verdict
    return names | scores | {"regressed": evaluation.regressed, "verdict": verdict and verdict.outcome}


def serialize_summary(evaluation: Evaluation) -> dict[str, Any]:
    """All but the items."""
    model, verdict, baseline = evaluation.model, evaluation.verdict, evaluation.baseline
    is_against_parent = baseline is not None and baseline.model_id == model.parent_id
    return {
        "format": 1,
        **serialize_score(evaluation),
        "job": evaluation.job_id,
        "weights": {name: getattr(model, name) for name in ("revision", "quantize", "dtype")},
        "settings": evaluation.settings,
        "deployment": evaluation.deployment or None,
        "system_prompt": evaluation.serving["system_prompt"] if "sampling" in evaluation.serving else None,
        "sampling": evaluation.serving.get("sampling"),
        "stale": evaluation.is_stale,
        "rubric": evaluation.rubric or None,
        "data": evaluation.data_name,
        "data_hash": evaluation.data_hash,
        "held_out": evaluation.held_out if evaluation.version_id else None,
        "judge": evaluation.judge or None,
        "against": evaluation.rival or None,
        "model_labelled": bool(evaluation.judge),
        "finished": evaluation.finished,
        **evaluation.summary,
        "baseline": baseline and baseline.target_name,
        "comparison": verdict and verdict.to_json(),
        "change_from_parent": evaluation.change if is_against_parent else None,
        "change_from_previous": evaluation.previous_change or None,
    }


def iter_items(evaluation: Evaluation) -> Iterator[dict[str, Any]]:
    """No cursor stays open while a slow download is read."""
    for start in range(0, evaluation.items.count(), _PAGE_SIZE):
        yield from (item.content for item in evaluation.items.filter(position__range=(start, start + _PAGE_SIZE - 1)))


def as_json(evaluation: Evaluation) -> Iterator[bytes]:
    yield orjson.dumps(serialize_summary(evaluation))[:-1] + b',"items":['
    for item in iter_items(evaluation):
        yield (b",\n" if item["position"] else b"\n") + orjson.dumps(item)
    yield b"]}\n"


def as_csv(evaluation: Evaluation) -> Iterator[str]:
    metrics, extras = list(evaluation.summary["metrics"]), ["loglikelihoods", "overlap", "labelled_by_model", "model"]
    criteria, columns = list(evaluation.summary.get("criteria", ())), list(evaluation.summary.get("columns", ()))
    prefixed = [*(f"criterion.{name}" for name in criteria), *(f"column.{name}" for name in columns)]
    yield "\ufeff" + _format_csv_row([*_COLUMNS, *extras, *metrics, *prefixed])
    for item in iter_items(evaluation):
        likelihoods = json.dumps(item["loglikelihoods"]) if "loglikelihoods" in item else ""
        about = [likelihoods, item.get("overlap", {}).get("source", ""), evaluation.judge, evaluation.model.name]
        cells = [*(item[name] for name in _COLUMNS), *about]
        for group, names in ("metrics", metrics), ("criteria", criteria), ("columns", columns):
            cells += [item.get(group, {}).get(name) for name in names]
        yield _format_csv_row(cells)


def _format_csv_row(cells: list[Any]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(escape(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue()
