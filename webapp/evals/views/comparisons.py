from typing import Any

from django.db.models import Max, QuerySet
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, render

from webapp.accounts.access import Request, Role, requires
from webapp.catalog.models import LanguageModel
from webapp.evals import comparison
from webapp.evals.models import Evaluation
from webapp.http import charts
from webapp.http.pages import paginate

MAX_MODELS, MAX_BENCHMARKS, ITEMS_PER_PAGE = 8, 15, 20


@requires(Role.ADMIN)
def show_table(request: Request) -> HttpResponse:
    """Benchmarks down, models across: those that were asked for, or else the ones run last."""
    current = Evaluation.objects.current()
    offered = list(LanguageModel.objects.filter(pk__in=current.values("model"), archived=False))
    requested_ids = [model.pk for model in offered if str(model.pk) in request.GET.getlist("model")]
    model_ids = requested_ids[:MAX_MODELS] or list(
        _list_newest_values(current.filter(model__archived=False), "model")[:MAX_MODELS]
    )
    models = [model for model in offered if model.pk in model_ids]
    page = paginate(request, _list_newest_values(current.filter(model__in=model_ids), "benchmark"), MAX_BENCHMARKS)
    benchmarks: dict[str, dict[int, Evaluation]] = {benchmark: {} for benchmark in page}
    for run in current.filter(model__in=model_ids, benchmark__in=list(benchmarks)):
        benchmarks[run.benchmark][run.model_id] = run
    rows = [_build_row(runs, models) for runs in benchmarks.values() if runs]
    context = {"offered": offered, "models": models, "rows": rows, "page": page, "most": MAX_MODELS}
    if rows:
        chosen = next((row for row in rows if row["about"].benchmark == request.GET.get("benchmark")), rows[0])
        summary = chosen["about"].summary
        points = [(run.model.name, run.summary["score"], *_get_interval_bounds(run)) for run in chosen["ranked"]]
        value_format = charts.format_percent if summary["bounded"] else charts.format_number
        chart = charts.draw_interval_chart(
            chosen["about"].label, points, x_title=summary["metric"], value_format=value_format
        )
        context |= {"chosen": chosen, "chart": chart}
    return render(request, "evals/table.html", context)


def _list_newest_values(runs: QuerySet[Evaluation], field: str) -> QuerySet[Evaluation, Any]:
    return runs.values(field).annotate(last=Max("pk")).order_by("-last").values_list(field, flat=True)


def _build_row(runs: dict[int, Evaluation], models: list[LanguageModel]) -> dict[str, Any]:
    for model in models:
        if model.pk in runs:
            runs[model.pk].model = model
    about = next(iter(runs.values()))
    ranked = sorted(runs.values(), key=lambda run: run.summary["score"], reverse=about.summary["higher_is_better"])
    return {"about": about, "ranked": ranked, "cells": [runs.get(model.pk) for model in models]}


def _get_interval_bounds(run: Evaluation) -> tuple[float, float]:
    low, high = (run.summary["score"] if end is None else end for end in run.summary["interval"])
    return low, high


@requires(Role.ADMIN)
def compare_pair(request: Request) -> HttpResponse:
    try:
        first, second = (
            get_object_or_404(Evaluation.objects.select_related("model"), pk=int(request.GET.get(name, "")))
            for name in ("first", "second")
        )
    except ValueError:
        raise Http404 from None
    margin = first.margin if first.baseline_id == second.pk else 0.0
    baseline_name = f"its run {second.pk}" if first.target_name == second.target_name else ""
    pairing = comparison.compare_runs(first, second, margin, baseline_name)
    show = request.GET.get("show") or ("second" if pairing.second_better and not pairing.first_better else "first")
    page = paginate(request, pairing.second_better if show == "second" else pairing.first_better, ITEMS_PER_PAGE)
    first_items, second_items = (
        {item.position: item.content for item in run.items.filter(position__in=[both[side] for both in page])}
        for side, run in enumerate((first, second))
    )
    context = {
        "first": first,
        "second": second,
        "pairing": pairing,
        "show": show,
        "page": page,
    }
    items = [(first_items[left], second_items[right]) for left, right in page]
    return render(request, "evals/pair.html", context | {"items": items, "verdict": pairing.verdict})
