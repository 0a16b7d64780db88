"""The charts and tables of a finished run's page."""

from typing import Any

from evaluation.breakdown import OTHER_LABEL
from webapp.evals.models import Evaluation, Item
from webapp.http import charts

MAX_MATRIX_LABELS = 20  # With more labels, only the most frequent confusions are listed.
MAX_CONFUSIONS = 30


def build_breakdowns(run: Evaluation, column: str) -> dict[str, Any]:
    """Return the template context for the run's summary. `column` is the kept column to group the pass rate by."""
    summary = run.summary
    context: dict[str, Any] = {}
    if letters := summary.get("letters"):
        labels = [chr(ord("A") + position) for position in range(len(letters["gold"]))]
        series = {"Picked": letters["predicted"], "Right": letters["gold"]}
        title = "How often each choice was picked"
        context["letters"] = charts.draw_bar_chart(title, labels, series, value_format=charts.format_percent)
    if subjects := summary["subjects"]:
        rows: list[tuple] = [
            (subject["subject"].replace("_", " ") or "other", subject["score"], *subject["interval"])
            for subject in subjects[:100]
        ]
        value_format = charts.format_percent if summary["bounded"] else charts.format_number
        context["subjects"] = charts.draw_interval_chart("Score by subject", rows, value_format=value_format)
    if columns := summary.get("columns"):
        column = (
            column
            if column in columns
            else min(columns, key=lambda name: (len(columns[name]) < 2, len(columns[name]), name))
        )
        context |= {"column": column, "column_names": sorted(columns), "column_rows": columns[column]}
    if confusion := summary.get("confusion"):
        context |= _build_confusion(confusion)
    return context


def list_failures(run: Evaluation, criterion: str) -> list[Item]:
    failed = run.items.filter(score=0, weight__gt=0).iterator()
    return [item for item in failed if criterion in item.content.get("failures", ())]


def _build_confusion(confusion: dict[str, dict[str, int]]) -> dict[str, Any]:
    labels = sorted(confusion)
    if len(labels) > MAX_MATRIX_LABELS:
        cells = [(label, predicted, count) for label in labels for predicted, count in confusion[label].items()]
        errors = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
        return {"confusions": errors[:MAX_CONFUSIONS]}
    predictions = [*labels, OTHER_LABEL]
    rows = [(label, [(confusion[label].get(name, 0), name == label) for name in predictions]) for label in labels]
    return {"predictions": predictions, "matrix": rows}
