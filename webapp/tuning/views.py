import math
from collections.abc import Iterable
from typing import Any

from django.db.models import F
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse

from inference.errors import Refused
from training import verdict
from training.config.descriptions import METHODS, TRAIN_METHODS
from webapp.accounts.access import Request, Role, requires
from webapp.catalog import actions as catalog
from webapp.http.forms import report_errors_on
from webapp.http.pages import paginate
from webapp.jobs.models import Job
from webapp.tuning import actions, curves, planning
from webapp.tuning.forms import ScoreForm, TrainForm
from webapp.tuning.options import TrainJob

MAX_OVERLAID_RUNS = 8


def _query_runs() -> Any:
    """Without their results, which hold a loss for every step."""
    runs = Job.objects.filter(kind="train").defer("state", "result").order_by("-pk")
    return runs.annotate(held_out=F("result__held_out"), comparison=F("result__comparison"), reason=F("result__reason"))


def _build_rows(runs: Iterable[Any]) -> list[tuple[Job, TrainJob, list[tuple[str, str, str]], verdict.Comparison]]:
    return [
        (
            job,
            job.get_options(TrainJob),
            curves.list_held_out_rows(job.held_out)[:2],
            verdict.load_comparison({"comparison": job.comparison, "reason": job.reason}),
        )
        for job in runs
    ]


@requires(Role.ADMIN)
def list_runs(request: Request) -> HttpResponse:
    page = paginate(request, _query_runs())
    return render(request, "tuning/list.html", {"page": page, "rows": _build_rows(page), "methods": TRAIN_METHODS})


@requires(Role.ADMIN)
def compare_runs(request: Request) -> HttpResponse:
    runs = list(_query_runs().filter(pk__in=parse_ids(request, "run"))[:MAX_OVERLAID_RUNS])[::-1]
    steps = {f"{job.get_options(TrainJob).name} ({job.pk})": curves.read_steps(job) for job in runs}
    context = {
        "rows": _build_rows(runs),
        "charts": curves.draw(steps, (*curves.CHARTED, "tokens_per_second")),
        "most": MAX_OVERLAID_RUNS,
    }
    return render(request, "tuning/overlay.html", context)


def parse_ids(request: Request, name: str) -> list[int]:
    return [int(text) for text in request.GET.getlist(name) if text.isdecimal() and len(text) < 10]


@requires(Role.ADMIN)
def start_training(request: Request, method: str) -> HttpResponse:
    if method in METHODS.keys() - TRAIN_METHODS.keys():
        if parent_method := METHODS[method].variant_of:
            return redirect(reverse("tuning:new", args=[parent_method], query=request.GET))
        return redirect(reverse(f"tuning:{method}", query=request.GET))
    initial = {
        "model": request.GET.get("model") or catalog.get_default_model(),
        "datasets": parse_ids(request, "dataset"),
    }
    form = _build_train_form(
        request, method, request.POST or None, initial=initial, requested_model=request.GET.get("model", "")
    )
    if form.is_valid():
        with report_errors_on(form):
            return redirect(actions.submit(form.get_options(), request.user, form.find_model)[0])
    context = {"form": form, "groups": form.group_fields(), "method": method, "about": METHODS[method]}
    return render(request, "tuning/new.html", context | {"methods": TRAIN_METHODS})


def _build_train_form(request: Request, method: str, data: Any, **options: Any) -> TrainForm:
    if method not in TRAIN_METHODS:
        raise Http404
    original = [get_object_or_404(Job, pk=number, kind="train") for number in parse_ids(request, "clone")[:1]]
    return TrainForm(method, data, original=next(iter(original), None), **options)


@requires(Role.ADMIN)
def estimate(request: Request, method: str) -> HttpResponse:
    form = _build_train_form(request, method, request.GET)
    form.full_clean()
    context: dict[str, Any]
    try:
        recipe = actions.resolve_options(form.get_options())
        plan, device = actions.estimate(recipe, form.find_model)
        context = {"plan": plan, "device": device, "recipe": recipe, "bytes": plan.memory_mb << 20}
        context |= {"least": plan.seconds * 0.7, "most": plan.seconds * 1.4 + 10}
        if method == "sft":
            context["labels"] = planning.infer_labels(recipe.versions)
    except Refused as error:
        context = {"problem": str(error)}
    return render(request, "tuning/_estimate.html", context)


@requires(Role.ADMIN)
def score(request: Request) -> HttpResponse:
    form = ScoreForm(request.POST or None, initial={"reward_model": request.GET.get("model")})
    context: dict[str, Any] = {"form": form}
    if form.is_valid():
        with report_errors_on(form):
            data = form.cleaned_data
            prompt, *texts = (data[name].replace("\r\n", "\n") for name in ("prompt", "text", "other"))
            texts = [text for text in texts if text]
            scores = context["scores"] = actions.score(data["reward_model"], prompt, texts, request.user)
            if len(scores) == 2:
                context["chance"] = (1 + math.tanh((scores[0] - scores[1]) / 2)) / 2
    return render(request, "tuning/score.html", context)
