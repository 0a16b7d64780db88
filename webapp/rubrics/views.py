from typing import Any

from django.contrib import messages
from django.http import Http404, HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.views.decorators.http import require_POST

from evaluation.rubrics.builtin import BUILTIN_RUBRICS
from evaluation.rubrics.schema import dump_rubric
from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires
from webapp.datasets import versions
from webapp.http.downloads import download
from webapp.http.forms import report_errors_on
from webapp.http.pages import paginate
from webapp.jobs.models import Job
from webapp.rubrics import actions, forms, lookup, reports, trials
from webapp.rubrics.models import AgreementReport, Rubric, RubricVersion

PAIRS_PER_PAGE = 10


def _get_version(request: Request, pk: int) -> RubricVersion:
    """Return the version that `?version=` names, or else the latest."""
    rubric, number = get_object_or_404(Rubric, pk=pk), request.GET.get("version")
    return lookup.find_version(f"{rubric.name}@{number}" if number else rubric.name)


def _list_criteria(version: RubricVersion, report: AgreementReport | None) -> list[dict[str, Any]]:
    agreements = {entry["name"]: entry for entry in report.summary["criteria"]} if report else {}
    return [{"criterion": entry, "agreement": agreements.get(entry.name)} for entry in version.load().criteria]


@requires(Role.ADMIN)
def list_rubrics(request: Request) -> HttpResponse:
    page = paginate(request, actions.list_latest_versions())
    builtin = [(name, label) for name, (label, _) in BUILTIN_RUBRICS.items()]
    return render(request, "rubrics/list.html", {"page": page, "builtin": builtin})


@requires(Role.ADMIN)
def show_rubric(request: Request, pk: int) -> HttpResponse:
    version = _get_version(request, pk)
    all_reports = AgreementReport.objects.filter(version__rubric=pk).select_related("version__rubric", "dataset")
    report = all_reports.defer("pairs").filter(version=version).first()
    context = {
        "version": version,
        "latest": version.rubric.get_latest_version(),
        "report": report,
        "rows": _list_criteria(version, report),
        "reports": all_reports.defer("pairs")[:10],
        "page": paginate(request, version.rubric.versions.select_related("user", "rubric").defer("definition"), 10),
    }
    return render(request, "rubrics/detail.html", context)


@requires(Role.ADMIN)
def edit_rubric(request: Request, pk: int | None = None) -> HttpResponse:
    version = _get_version(request, pk) if pk is not None else None
    if request.method == "POST":
        form, rows = forms.EditorForm(request.POST), forms.read_rows(request.POST)
    elif version:
        initial = {"judge": version.rubric.judge, "previous_number": version.rubric.get_latest_version().number}
        form, rows = forms.EditorForm(initial=initial), list(map(forms.build_row, version.load().criteria))
    else:
        form, rows = forms.EditorForm(initial={"previous_number": 0}), [forms.BLANK_ROW]
    if form.is_valid():
        with report_errors_on(form):
            data = form.cleaned_data
            saved = actions.save_rubric(
                version.rubric.name if version else data["name"],
                forms.parse_rows(rows),
                user=request.user,
                note="Edited" if version else "Created",
                judge=lookup.find_judge(data["judge"]) if data["judge"] else None,
                previous_number=data["previous_number"],
            )
            if not data["judge"]:
                Rubric.objects.filter(pk=saved.rubric_id).update(judge=None)
            return redirect(saved.rubric)
    context = {"form": form, "rows": rows, "version": version, "checks": forms.CHECK_CHOICES, "blank": forms.BLANK_ROW}
    return render(request, "rubrics/edit.html", context)


@requires(Role.ADMIN, logged=False)
@require_POST
def try_rubric(request: Request) -> HttpResponse:
    """Score a few replies by the editor's unsaved criteria."""
    form, results = forms.EditorForm(request.POST), []
    if form.is_valid():
        with report_errors_on(form):
            data, rubric = form.cleaned_data, forms.parse_rows(forms.read_rows(request.POST))
            cases = [trials.build_case(data["prompt"], data["reply"])] if data["reply"] else []
            cases += trials.sample_cases(versions.find(data["dataset"]), rubric) if data["dataset"] else []
            if not cases:
                raise Refused("Choose a dataset that has replies, or type a reply.")
            draft = lookup.ResolvedRubric("in the editor", rubric)
            results = trials.run_trials(draft, data["judge"], cases, str(request.user.pk))
    passed_count = sum(trial.score.passed is True for trial in results)
    return render(request, "rubrics/_trials.html", {"form": form, "trials": results, "passed_count": passed_count})


@requires(Role.ADMIN)
def import_rubric(request: Request) -> HttpResponse:
    form = forms.ImportForm(request.POST, request.FILES) if request.method == "POST" else forms.ImportForm()
    if form.is_valid():
        with report_errors_on(form):
            saved = actions.save_rubric(
                form.cleaned_data["name"], form.parse_rubric(), user=request.user, note="Imported"
            )
            return redirect(saved.rubric)
    return render(request, "rubrics/form.html", {"form": form, "title": "Import a rubric", "button": "Import"})


@requires(Role.ADMIN)
def export_rubric(request: Request, pk: int) -> HttpResponseBase:
    version = _get_version(request, pk)
    return download([dump_rubric(version.load())], f"{version}.yaml", "application/yaml; charset=utf-8")


@requires(Role.ADMIN)
@require_POST
def delete_rubric(request: Request, pk: int) -> HttpResponse:
    rubric = get_object_or_404(Rubric, pk=pk)
    actions.delete_rubric(rubric)
    messages.success(request, f"{rubric} is deleted.")
    return redirect("rubrics:list")


@requires(Role.ADMIN)
def fit_rubric(request: Request) -> HttpResponse:
    form = forms.FitForm(request.POST) if request.method == "POST" else forms.FitForm(initial=request.GET.dict())
    if form.is_valid():
        with report_errors_on(form):
            return redirect(actions.submit_fit(form.get_options(), request.user))
    about = "Criteria are drafted from your guidelines and people's feedback, then weighed by people's rankings."
    return render(
        request, "rubrics/form.html", {"form": form, "title": "Fit a rubric", "about": about, "button": "Fit"}
    )


@requires(Role.ADMIN)
def measure_agreement(request: Request, pk: int) -> HttpResponse:
    version = _get_version(request, pk)
    initial = {"judge": version.rubric.judge} | request.GET.dict()
    form = forms.AgreementForm(request.POST) if request.method == "POST" else forms.AgreementForm(initial=initial)
    if form.is_valid():
        with report_errors_on(form):
            return redirect(actions.submit_agreement(form.get_options(rubric=str(version)), request.user))
    about = "How often the rubric, and each criterion, orders two replies as people did."
    context = {"form": form, "title": f"Agreement of {version}", "about": about, "button": "Measure"}
    return render(request, "rubrics/form.html", context)


@requires(Role.ADMIN)
def show_report(request: Request, pk: int) -> HttpResponse:
    report = get_object_or_404(AgreementReport.objects.select_related("version__rubric", "dataset", "judge"), pk=pk)
    page = paginate(request, range(len(report.pairs)), PAIRS_PER_PAGE)
    context = {
        "report": report,
        "latest": report.version.rubric.get_latest_version(),
        "rows": _list_criteria(report.version, report),
        "page": page,
        "pairs": reports.describe_pairs(report, page.object_list),
    }
    return render(request, "rubrics/report.html", context)


@requires(Role.ADMIN)
@require_POST
def correct_judgment(request: Request, pk: int) -> HttpResponse:
    report, form = get_object_or_404(AgreementReport, pk=pk), forms.CorrectionForm(request.POST)
    if not form.is_valid():
        raise Http404
    data = form.cleaned_data
    answer = data["answer"] == "yes"
    reports.correct_judgment(report, data["pair"], data["side"], data["criterion"], data["field"], answer, request.user)
    return redirect(f"{report.get_absolute_url()}?page={data['pair'] // PAIRS_PER_PAGE + 1}#pair-{data['pair']}")


def render_job_panel(request: Request, job: Job) -> str:
    if job.kind not in (actions.FIT_JOB_KIND, actions.AGREEMENT_JOB_KIND) or job.status != Job.Status.DONE:
        return ""
    name, _, number = job.result["rubric"].partition("@")
    context = {
        "result": job.result,
        "version": RubricVersion.objects.filter(rubric__name=name, number=number or 0).first(),
        "report": AgreementReport.objects.filter(pk=job.result.get("report")).defer("pairs").first(),
    }
    return render_to_string("rubrics/_job.html", context)
