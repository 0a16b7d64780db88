from django.contrib import messages
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires
from webapp.catalog.models import LanguageModel
from webapp.datasets import test_sets
from webapp.datasets.models import Version
from webapp.evals import actions, exports, planning, suites
from webapp.evals.forms import ModelForm, RunForm, SuiteForm
from webapp.evals.models import Evaluation
from webapp.evals.views import breakdowns
from webapp.http.downloads import download
from webapp.http.forms import report_errors_on
from webapp.http.pages import paginate

ITEMS_PER_PAGE = 20
FILTERS: dict[str, dict[str, int]] = {
    "all": {},
    "wrong": {"score__lt": 1, "weight__gt": 0},
    "refused": {"weight": 0},
    "right": {"score__gte": 1},
    "degenerate": {"degenerate": True},
    "seen": {"contaminated": True},
}


@requires(Role.ADMIN)
def create_run(request: Request) -> HttpResponse:
    models = LanguageModel.objects.filter(pk__in=_get_ids(request, "model"))
    version = Version.objects.filter(pk__in=_get_ids(request, "version")).first()
    initial = {"models": [model.name for model in models], "task": request.GET.get("task"), "dataset": str(version)}
    form = RunForm(request.POST, request.FILES) if request.method == "POST" else RunForm(initial=initial)
    if form.is_valid():
        with report_errors_on(form):
            return redirect(form.start(request.user)[0].job)
    return render(request, "evals/new.html", {"form": form})


@requires(Role.ADMIN)
@require_POST
def start_suite(request: Request, pk: int) -> HttpResponse:
    model, form = get_object_or_404(LanguageModel, pk=pk), SuiteForm(request.POST)
    if not form.is_valid():
        name, errors = next(iter(form.errors.items()))
        raise Refused(f"{form[name].label}: {errors[0]}")
    options = form.get_options(model=model.name)
    job = suites.submit_after(model.name, request.user, None, options.suite, options.baseline, options.margin)
    return redirect(job)


@requires(Role.ADMIN)
@require_POST
def set_test_set(request: Request, pk: int) -> HttpResponse:
    version = get_object_or_404(Version.objects.published(), pk=pk)
    test_sets.set_test_set(version, "undo" not in request.POST)
    return redirect(version)


@requires(Role.ADMIN)
def list_runs(request: Request) -> HttpResponse:
    page = paginate(request, Evaluation.objects.select_related("model", "job"), 30)
    return render(request, "evals/runs.html", {"page": page})


@requires(Role.ADMIN)
def show_run(request: Request, pk: int) -> HttpResponse:
    run = get_object_or_404(Evaluation.objects.select_related("model", "job"), pk=pk)
    if not run.finished:
        return render(request, "evals/unfinished.html", {"run": run})
    criterion = request.GET.get("criterion", "")
    has_failures = bool(run.rubric) and run.summary["score"] < 1
    show = request.GET.get("show", "wrong" if has_failures else "all")
    items = breakdowns.list_failures(run, criterion) if criterion else run.items.filter(**FILTERS.get(show, {}))
    others = Evaluation.objects.current().filter(data_hash=run.data_hash, settings__task=run.settings["task"])
    context = {
        "run": run,
        "summary": run.summary,
        "show": show,
        "criterion": criterion,
        "page": paginate(request, items, ITEMS_PER_PAGE),
        "others": others.exclude(pk=pk).select_related("model")[:50],
        "agreement": actions.find_judge_agreement(run.judge),
        "counterpart": actions.find_choices_only_counterpart(run),
        "form": ModelForm(initial={"model": str(run.model.parent)}),
    }
    context |= breakdowns.build_breakdowns(run, request.GET.get("column", ""))
    return render(request, "evals/run.html", context)


@requires(Role.ADMIN)
def export_run(request: Request, pk: int, kind: str) -> StreamingHttpResponse:
    run = get_object_or_404(Evaluation.objects.exclude(finished=None), pk=pk)
    name = f"{run.model.name.replace('/', '-')}-{run.settings['task']}-{pk}.{kind}"
    if kind == "json":
        return download(exports.as_json(run), name, "application/json")
    if kind == "csv":
        return download(exports.as_csv(run), name, "text/csv; charset=utf-8")
    raise Http404


@requires(Role.ADMIN)
@require_POST
def repeat_run(request: Request, pk: int) -> HttpResponse:
    run, form = get_object_or_404(Evaluation, pk=pk), ModelForm(request.POST)
    if not form.is_valid():
        raise Http404
    changes = {"choices_only": True} if "choices_only" in request.POST else {}
    target = planning.find_target(form.cleaned_data["model"])
    return redirect(actions.rerun_evaluation(run, target, request.user, **changes).job)


@requires(Role.ADMIN)
@require_POST
def delete_run(request: Request, pk: int) -> HttpResponse:
    actions.delete_evaluation(get_object_or_404(Evaluation, pk=pk))
    messages.success(request, "The run is deleted.")
    return redirect("evals:runs")


def _get_ids(request: Request, name: str) -> list[int]:
    return [int(text) for text in request.GET.getlist(name) if text.isdecimal() and len(text) < 10]
