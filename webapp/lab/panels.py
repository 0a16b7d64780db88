"""What the lab adds to the pages of models and jobs."""

import math
from itertools import groupby
from typing import Any

from django.db.models import QuerySet
from django.template.loader import render_to_string

from inference.ngram.options import SMOOTHINGS
from webapp.accounts.access import Request
from webapp.catalog.models import Kind, LanguageModel
from webapp.http import charts
from webapp.jobs.models import Job
from webapp.lab.forms import SCORERS
from webapp.lab.models import Measurement

MAX_LISTED_TEXTS = 5


def render_model_buttons(request: Request, model: LanguageModel) -> str:
    usable = model.kind in (*SCORERS, Kind.ENCODER)
    return render_to_string("lab/_buttons.html", {"model": model}) if usable else ""


def render_measurements(request: Request, model: LanguageModel) -> str:
    """The model beside every other that was measured on the same texts."""
    if model.kind not in SCORERS:
        return ""
    digests = list(model.measurements.order_by("-created").values_list("digest", flat=True)[:MAX_LISTED_TEXTS])
    texts = _group_by_text(Measurement.objects.filter(digest__in=digests, model__archived=False))
    return render_to_string("lab/_measured.html", {"model": model, "texts": texts})


def _group_by_text(measurements: QuerySet[Measurement]) -> list[list[Measurement]]:
    rows = measurements.select_related("model").order_by("digest", "bits_per_byte")
    return [list(group) for _, group in groupby(rows, lambda row: row.digest)]


def render_job_result(request: Request, job: Job) -> str:
    if job.kind == "perplexity" and job.state.get("digest"):
        return render_to_string(
            "lab/_measured.html", {"texts": _group_by_text(Measurement.objects.filter(digest=job.state["digest"]))}
        )
    if job.status != Job.Status.DONE:
        return ""
    if job.kind == "ngram-study":
        return render_to_string("lab/_smoothing.html", build_study_context(job.result["trials"]))
    return render_to_string("lab/_counts.html", job.result) if job.kind == "ngram-train" else ""


def build_study_context(trials: list[dict[str, Any]]) -> dict[str, Any]:
    def draw_chart(title: str, figure: str, y_title: str, **options: Any) -> str:
        series = {
            label: [(t["order"], t[figure]) for t in trials if t["smoothing"] == name and t[figure] is not None]
            for name, label in SMOOTHINGS.items()
        }
        return charts.draw_line_chart(title, series, x_title="Order", y_title=y_title, **options)

    rows = [trial | {"label": SMOOTHINGS[trial["smoothing"]]} for trial in trials]
    best = min(rows, key=lambda row: math.inf if row["entropy"] is None else row["entropy"])
    return {
        "trials": rows,
        "best": best,
        "entropy": draw_chart("Entropy against order", "entropy", "Bits per token"),
        "accuracy": draw_chart(
            "Top-3 accuracy against order", "top3", "Among three guesses", value_format=charts.format_percent
        ),
    }
