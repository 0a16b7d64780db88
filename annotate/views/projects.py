"""An admin's pages about whole projects."""

from dataclasses import astuple
from typing import Any

import orjson
from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_POST

from annotate import actions, metrics, results, rounds
from annotate.forms import JudgeForm, ProjectForm, SelectionForm, TasksForm
from annotate.metrics import ProjectProgress
from annotate.model_results import compute_results
from annotate.models import Project
from annotate.options import ProjectJob
from inference.errors import Refused
from training.improve import MIN_RANKINGS
from training.records import to_json
from webapp.accounts.access import Request, Role, requires
from webapp.accounts.models import User
from webapp.catalog.models import LanguageModel
from webapp.datasets.models import DatasetKind
from webapp.http import charts
from webapp.http.downloads import download
from webapp.http.forms import report_errors_on
from webapp.http.pages import format_count, paginate
from webapp.jobs.models import Job
from webapp.tuning.labelling.options import LabelJob

MAX_SYNCHRONOUS_FREEZE = 300  # tasks and answers; a larger project is frozen by a job
MAX_LISTED_SOURCES = 20
LABEL_KINDS = ("label", "annotate.judge")  # the second is how 0.2.0 stored a project's labelling jobs


def render_tab(request: Request, project: Project, name: str, **context: Any) -> HttpResponse:
    context |= {"project": project, "progress": ProjectProgress.from_totals(project.tally), "tab": name}
    return render(request, f"annotate/{name}.html", context)


@requires(Role.ADMIN)
def list_projects(request: Request) -> HttpResponse:
    archived = "archived" in request.GET
    listed = Project.objects.filter(archived=archived).defer("guidelines", "tickets")
    page = paginate(request, listed.order_by("paused", "-pk"))
    rows = [
        (project, ProjectProgress.from_totals(project.tally), metrics.compute_alpha(project.tally)) for project in page
    ]
    context = {
        "page": page,
        "rows": rows,
        "archived": archived,
        "in_archive": Project.objects.filter(archived=True).count(),
    }
    return render(request, "annotate/projects.html", context)


@requires(Role.ADMIN)
def create_project(request: Request) -> HttpResponse:
    """`?dataset=` picks a version to take the tasks from."""
    initial = {"origin": "dataset", "dataset": request.GET["dataset"]} if "dataset" in request.GET else {}
    form = ProjectForm(request.POST or None)
    tasks = TasksForm(request.POST or None, request.FILES or None, initial=initial)
    if form.is_valid() & tasks.is_valid():
        with report_errors_on(form), transaction.atomic():
            project = form.commit(request.user)
            tasks.commit(project, request.user)
            return redirect(project)
    return render(request, "annotate/create.html", {"form": form, "tasks": tasks})


@requires(Role.ADMIN)
def show_dashboard(request: Request, project_id: int) -> HttpResponse:
    project = get_object_or_404(Project, pk=project_id)
    annotators = metrics.list_annotator_stats(project.tally)
    names = dict(User.objects.filter(pk__in=[annotator.id for annotator in annotators]).values_list("pk", "username"))
    days = metrics.count_daily_answers(project.tally, timezone.now().date())
    agreement: list[Any] = [
        (names[annotator.id], *astuple(annotator.agreement)) for annotator in annotators if annotator.agreement
    ]
    sources = list(project.sources.select_related("job").defer("job__params").order_by("-pk")[:MAX_LISTED_SOURCES])
    model_results = compute_results(project)
    return render_tab(
        request,
        project,
        "dashboard",
        alpha=metrics.compute_alpha(project.tally),
        tau=metrics.estimate_tau_x(project.tally),
        results=model_results,
        criteria=[
            (
                criterion["label"],
                [(result.name, result.list_rating_shares(criterion)) for result in model_results.models]
                or [("", metrics.compute_rating_shares(project.tally, criterion))],
                metrics.compute_criterion_alpha(project.tally, criterion),
            )
            for criterion in project.criteria
        ],
        to_improve=rounds.choose_model_to_improve(project),
        fewest_rankings=MIN_RANKINGS,
        people=[(names[annotator.id], annotator) for annotator in annotators],
        daily_chart=charts.draw_bar_chart(
            "Answers per day", [f"{day:%b} {day.day}" for day in days], {"Answers": [*days.values()]}
        ),
        agreement_chart=agreement
        and charts.draw_interval_chart("Agreement", agreement[:20], value_format=charts.format_percent),
        sources=sources,
        live=any(source.job and source.job.active for source in sources),
    )


@requires(Role.ADMIN)
def add_tasks(request: Request, project_id: int) -> HttpResponse:
    project = get_object_or_404(Project, pk=project_id)
    tasks = TasksForm(request.POST or None, request.FILES or None)
    if tasks.is_valid():
        with report_errors_on(tasks):
            tasks.commit(project, request.user)
            return redirect(project)
    return render_tab(request, project, "add", tasks=tasks)


@requires(Role.ADMIN)
def edit_settings(request: Request, project_id: int) -> HttpResponse:
    project = get_object_or_404(Project, pk=project_id)
    form = ProjectForm(request.POST or None, instance=Project.objects.get(pk=project_id))
    if form.is_valid():
        with report_errors_on(form):
            form.commit(request.user)
            messages.success(request, "The settings are saved.")
            return redirect(project)
    return render_tab(request, project, "settings", form=form, holds_work=actions.has_answers(project))


@requires(Role.ADMIN)
def freeze_project(request: Request, project_id: int) -> HttpResponse:
    project = get_object_or_404(Project, pk=project_id)
    form = SelectionForm(project, request.POST or None)
    if form.is_valid():
        with report_errors_on(form):
            freeze_action = results.freeze if _is_small(project) else actions.submit_freeze_job
            options = form.get_options()
            return redirect(freeze_action(project, options.name, options.to_selection(project), request.user))
    return render_tab(request, project, "freeze", form=form)


def _is_small(project: Project) -> bool:
    progress = ProjectProgress.from_totals(project.tally)
    return progress.answers + sum(progress.states.values()) <= MAX_SYNCHRONOUS_FREEZE


@requires(Role.ADMIN)
@require_POST
def start_improve(request: Request, project_id: int) -> HttpResponse:
    """Where none of the project's own models can be tuned, Improve's form asks for one."""
    project = get_object_or_404(Project, pk=project_id, kind=Project.Kind.RANK)
    model = rounds.choose_model_to_improve(project)
    try:
        if model and _is_small(project):
            return redirect(rounds.freeze_for_improve(project, request.user)(model))
        if model:
            return redirect(rounds.submit_improve_job(project, model, request.user))
        return redirect(reverse("tuning:improve", query={"dataset": actions.freeze_rankings(project, request.user).pk}))
    except Refused as error:
        messages.error(request, str(error))
        return redirect(project)


@requires(Role.ADMIN)
@require_POST
def start_next_round(request: Request, pk: int) -> HttpResponse:
    return redirect(rounds.start_next_round(get_object_or_404(LanguageModel, pk=pk), request.user))


@requires(Role.ADMIN)
def judge_project(request: Request, project_id: int) -> HttpResponse:
    project = get_object_or_404(Project, pk=project_id)
    recent = Job.objects.filter(kind__in=LABEL_KINDS, params__project=project.pk).order_by("-pk")[:10]
    runs = [(job, job.get_options(LabelJob)) for job in recent]
    names = [options.name for _, options in runs if options.name]
    name = names[0] if names else actions.choose_dataset_name(project, DatasetKind.PREFERENCES, "-judged")
    form = JudgeForm(request.POST or None, initial={"dataset": name, "model": runs and runs[0][1].judge})
    if form.is_valid():
        with report_errors_on(form):
            dataset = (form.cleaned_data["dataset"] or name) if "rank" in request.POST else ""
            return redirect(actions.submit_judge_job(project, form.cleaned_data["model"], dataset, request.user))
    return render_tab(
        request, project, "judge", form=form, runs=runs, mutual=metrics.compute_mutual_agreement(project.tally)
    )


@requires(Role.ADMIN)
def download_answers(request: Request, project_id: int) -> HttpResponseBase:
    """Every answer as it stands now, those to dropped and unfinished tasks too."""
    tasks = results.iter_answered_tasks(get_object_or_404(Project, pk=project_id))
    rows = (
        to_json(results.build_ranking_record(task, assignments)) | {"state": task.state} for task, assignments in tasks
    )
    lines = (orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
    return download(lines, f"project-{project_id}-answers.jsonl", "application/jsonl")


@requires(Role.ADMIN)
@require_POST
def delete_project(request: Request, project_id: int) -> HttpResponse:
    actions.delete_project(get_object_or_404(Project, pk=project_id))
    messages.success(request, "The project is deleted.")
    return redirect("annotate:projects")


@requires(Role.ADMIN)
@require_POST
def discard_waiting(request: Request, project_id: int) -> HttpResponse:
    project = get_object_or_404(Project, pk=project_id)
    actions.discard_waiting(project)
    return redirect(project)


def describe_project_count() -> str:
    return format_count(Project.objects.filter(kind=Project.Kind.RANK).count(), "project")


def describe_answer_count() -> str:
    return format_count(
        sum(ProjectProgress.from_totals(tally).answers for tally in Project.objects.values_list("tally", flat=True)),
        "answer",
    )


def render_job_panel(request: Request, job: Job) -> str:
    if job.kind in LABEL_KINDS:
        project_id = job.get_options(LabelJob).project
    else:
        project_id = job.get_options(ProjectJob).project if job.kind.startswith("annotate.") else None
    return render_to_string("annotate/_job.html", {"job": job, "project_id": project_id}) if project_id else ""
