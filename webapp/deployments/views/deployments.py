"""The list of deployments, and the page of one. Schemas and statistics are imported on use, to keep start-up light."""

from typing import Any

from django.db.models import Q
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.utils.html import format_html
from django.utils.http import urlencode
from django_htmx.http import HttpResponseClientRefresh

from inference.messages import format_answer
from webapp.accounts.access import Request, Role, requires
from webapp.catalog import revisions
from webapp.catalog.models import DEFAULT_DEPLOYMENT, Deployment, LanguageModel, Revision
from webapp.deployments import diffs, reports
from webapp.http import charts
from webapp.http.pages import paginate
from webapp.jobs.models import Job
from webapp.runtime import addresses

REVISIONS_PER_PAGE = 20
SHOWN_DISAGREEMENTS = 5
SHOWN_REFRESH_RUNS = 3


@requires(Role.ADMIN)
def list_deployments(request: Request) -> HttpResponse:
    """With `?model=`, it offers to deploy that model."""
    page = paginate(request, Deployment.objects.select_related("live", "candidate"))
    return render(request, "deployments/list.html", {"page": page, "model": request.GET.get("model", "")[:100]})


@requires(Role.ADMIN)
def show_deployment(request: Request, pk: int) -> HttpResponse:
    from webapp.deployments import refresh

    refresh.report_ended_runs()
    deployment = get_object_or_404(Deployment, pk=pk)
    history = deployment.revisions.select_related("author", "job", "model", "fallback", "previous").order_by("-number")
    page = paginate(request, history, REVISIONS_PER_PAGE)
    calibrated = [arm for arm in (deployment.live, deployment.candidate) if arm and arm.calibration]
    context = {
        "deployment": deployment,
        "live": deployment.live,
        "previous": revisions.find_previous(deployment),
        "api_url": addresses.build_public_url("/v1"),
        "usage": reports.build_report("day", deployment=deployment.name)["total"],
        "running_jobs": _list_running_jobs(deployment),
        "calibrations": [(revision, _draw_calibration(revision)) for revision in calibrated],
        "recipe": refresh.get_recipe(deployment),
        "refresh_runs": deployment.refresh_runs.all()[:SHOWN_REFRESH_RUNS],
        "page": page,
        "history": [_describe_change(deployment, revision) for revision in page],
        "can_delete": deployment.name != DEFAULT_DEPLOYMENT,
    }
    return render(request, "deployments/detail.html", context | _describe_rollout(deployment))


@requires(Role.ADMIN)
def show_progress(request: Request, pk: int) -> HttpResponse:
    """The page polls this while jobs run, and is reloaded when they have ended."""
    running_jobs = _list_running_jobs(get_object_or_404(Deployment, pk=pk))
    if not running_jobs:
        return HttpResponseClientRefresh()
    return render(request, "deployments/_progress.html", {"running_jobs": running_jobs})


def render_job_panel(request: Request, job: Job) -> str:
    deployment = Deployment.objects.filter(Q(revisions__job=job) | Q(refresh_runs__job=job)).first()
    if deployment is None:
        return ""
    return format_html('<p><a class="button" href="{}">Open {}</a></p>', deployment.get_absolute_url(), deployment)


def render_deploy_button(request: Request, model: LanguageModel) -> str:
    if not model.is_generative:
        return ""
    query = urlencode({"model": model.name})
    return format_html('<a class="button" href="{}?{}">Deploy</a>', reverse("deployments:list"), query)


def _list_running_jobs(deployment: Deployment) -> list[Job]:
    active_jobs = Job.objects.filter(status__in=Job.ACTIVE)
    running_jobs = {
        *active_jobs.filter(pk__in=deployment.revisions.values("job")),
        *active_jobs.filter(kind="deployment-score", params__deployment_id=deployment.pk),
        *(job for run in deployment.refresh_runs.filter(outcome="") for job in run.list_jobs() if job.active),
    }
    return sorted(running_jobs, key=lambda job: job.pk)


def _describe_change(deployment: Deployment, revision: Revision) -> tuple[Revision, Revision | None, list[Any]]:
    """A revision is compared with the one that it replaced or, if it has never been live, would replace."""
    baseline = revision.previous if revision.activated else deployment.live
    return revision, baseline, diffs.compute_diff(baseline, revision)


def _describe_rollout(deployment: Deployment) -> dict[str, Any]:
    from webapp.deployments import comparison, replies

    if deployment.candidate is None:
        return {}
    disagreements = replies.select_disagreements(deployment)
    return {
        "traffic_percent": f"{100 * deployment.traffic:g}",
        "arms": comparison.compare_arms(deployment),
        "disagreement_count": disagreements.count(),
        "disagreements": [
            (stored, [format_answer(reply.message) for reply in replies.list_reply_pair(stored)])
            for stored in disagreements[:SHOWN_DISAGREEMENTS]
        ],
    }


def _draw_calibration(revision: Revision) -> str:
    points = revision.calibration["points"]
    series = {
        "Accuracy": [(100 * point["coverage"], point["accuracy"]) for point in points],
        "Lower bound": [(100 * point["coverage"], point["lower_bound"]) for point in points if point["count"] >= 20],
        "Required": [(0, revision.min_accuracy or 0), (100, revision.min_accuracy or 0)],
    }
    return charts.draw_line_chart(
        "Accuracy against the share answered locally",
        series,
        x_title="Share answered locally, in percent",
        value_format=charts.format_percent,
    )
