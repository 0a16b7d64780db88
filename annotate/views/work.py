"""The annotator's pages, and the requests that the ranking page makes."""

from collections.abc import Sequence
from typing import Any

import orjson
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from annotate import work
from annotate.metrics import ProjectProgress
from annotate.models import Assignment, Project, Task
from annotate.views.cards import build_assignment_card, format_storage_prefix
from inference.errors import NotFound, Refused
from webapp.accounts.access import Request, Role, requires

State = Task.State

LATE = "Your last answer came after its task had gone to somebody else. It is kept, but has no vote."


@requires(Role.ANNOTATOR)
def list_queues(request: Request) -> HttpResponse:
    projects = (
        Project.objects.open_to(request.user).filter(paused=False, archived=False).defer("guidelines").order_by("-pk")
    )
    rows = [
        (project, ProjectProgress.from_totals(project.tally), _count_user_answers(request, project))
        for project in projects
    ]
    return render(request, "annotate/queues.html", {"rows": sorted(rows, key=lambda row: not row[1].left)})


@requires(Role.ANNOTATOR)
def show_workspace(request: Request, project_id: int) -> HttpResponse:
    project = _get_member_project(request, project_id)
    return render(
        request,
        "annotate/work.html",
        {"project": project, "storage_prefix": format_storage_prefix(project, request.user)},
    )


@requires(Role.ANNOTATOR)
@require_POST
def lease_tasks(request: Request, project_id: int) -> HttpResponse:
    leased = work.lease_tasks(project_id, request.user)
    lapsed = [] if leased.project.archived else work.list_expired_drafts(leased.project, request.user)
    return _build_lease_response(request, _parse_body(request), leased, lapsed)


@requires(Role.ANNOTATOR)
@require_POST
def submit_answer(request: Request, project_id: int, assignment_id: int) -> HttpResponse:
    body = _parse_body(request)
    answer, seconds, revision = body.get("answer"), body.get("seconds", 0), body.get("revision")
    leased = work.submit_answer(project_id, request.user, assignment_id, answer, seconds, revision)
    return _build_lease_response(request, body, leased)


@requires(Role.ANNOTATOR)
@require_POST
def skip_task(request: Request, project_id: int, assignment_id: int) -> HttpResponse:
    return _build_lease_response(request, _parse_body(request), work.skip_task(project_id, request.user, assignment_id))


@requires(Role.ANNOTATOR)
@require_POST
def save_draft(request: Request, project_id: int, assignment_id: int) -> HttpResponse:
    work.save_draft(
        _get_member_project(request, project_id), request.user, assignment_id, _parse_body(request).get("draft")
    )
    return _build_json_response({})


@requires(Role.ANNOTATOR)
@require_POST
def reopen_assignment(request: Request, project_id: int, assignment_id: int) -> HttpResponse:
    project = _get_member_project(request, project_id)
    return _build_json_response(
        build_assignment_card(project, work.get_assignment(project.pk, request.user, assignment_id))
    )


@requires(Role.ANNOTATOR)
@require_POST
def get_previous_card(request: Request, project_id: int) -> HttpResponse:
    project = _get_member_project(request, project_id)
    assignment = work.find_previous_assignment(project.pk, request.user, _parse_body(request).get("before"))
    return _build_json_response({"card": assignment and build_assignment_card(project, assignment)})


@requires(Role.ANNOTATOR)
@require_POST
def stop_session(request: Request, project_id: int) -> HttpResponse:
    work.release_user_leases(_get_member_project(request, project_id).pk, request.user)
    return redirect("annotate:queues")


def _get_member_project(request: Request, project_id: int) -> Project:
    if project := Project.objects.open_to(request.user).defer("tally", "tickets").filter(pk=project_id).first():
        return project
    raise NotFound("This project was deleted, or you are no longer a member of it.")


def _count_user_answers(request: Request, project: Project) -> int:
    return project.tally.get(f"{request.user.pk} answers", 0)


def _parse_body(request: Request) -> dict[str, Any]:
    try:
        body = orjson.loads(request.body)
    except orjson.JSONDecodeError as error:
        raise Refused(f"The request is not JSON: {error}") from None
    kinds: dict[str, Any] = {"have": list, "seconds": int | float, "before": int | None, "revision": int}
    if not isinstance(body, dict) or not all(isinstance(body[key], kinds[key]) for key in kinds.keys() & body):
        raise Refused("The request has a field of the wrong type.")
    return body


def _build_json_response(value: object) -> HttpResponse:
    return HttpResponse(orjson.dumps(value), content_type="application/json")


def _build_lease_response(
    request: Request, body: dict[str, Any], leased: work.LeasedTasks, lapsed: Sequence[Assignment] = ()
) -> HttpResponse:
    """The leased tasks that the page does not have yet, and the project's progress."""
    progress = ProjectProgress.from_totals(leased.project.tally)
    new = [assignment for assignment in (*lapsed, *leased.leases) if assignment.pk not in body.get("have", [])]
    return _build_json_response(
        {
            "cards": [
                build_assignment_card(leased.project, assignment) | {"lapsed": assignment in lapsed}
                for assignment in new
            ],
            "leased": [lease.pk for lease in leased.leases],
            "status": _get_idle_reason(leased.project, progress),
            "mine": _count_user_answers(request, leased.project),
            "finished": progress.finished,
            "total": progress.total,
            "notice": LATE if leased.late else "",
        }
    )


def _get_idle_reason(project: Project, progress: ProjectProgress) -> str:
    if project.archived:
        return "archived"
    if project.paused:
        return "paused"
    if progress.states[State.SAMPLING]:
        return "sampling"
    if progress.states[State.IN_PROGRESS]:
        return "all-leased"
    return "others" if progress.left else "done" if progress.total else "empty"
