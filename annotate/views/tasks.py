"""An admin's pages about single tasks: the list, and the review of one."""

from typing import Any

import orjson
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse

from annotate import actions
from annotate.answers import SubmittedRanking
from annotate.metrics import ProjectProgress
from annotate.models import Assignment, Project, Task
from annotate.views.cards import build_card, format_storage_prefix, format_tool_calls
from annotate.views.projects import render_tab
from inference.errors import Refused
from webapp.accounts.access import Request, Role, requires

State = Task.State

PAGE_SIZE = 50


def _parse_cursor(request: Request) -> int:
    after = request.GET.get("after", "")
    return int(after) if after.isascii() and after.isdigit() and len(after) < 18 else 0


@requires(Role.ADMIN)
def list_tasks(request: Request, project_id: int) -> HttpResponse:
    """Pages follow an index from where the last one ended, so the last is as quick as the first."""
    project = get_object_or_404(Project, pk=project_id)
    state = request.GET.get("state", "")
    tasks, key = (project.tasks.filter(state=state), "ticket") if state in State.values else (project.tasks.all(), "pk")
    page = list(tasks.filter(**{f"{key}__gt": _parse_cursor(request)}).order_by(key)[: PAGE_SIZE + 1])
    counts = ProjectProgress.from_totals(project.tally).states
    return render_tab(
        request,
        project,
        "tasks",
        state=state,
        filters=[(value, label, counts[value]) for value, label in State.choices if counts[value] or value == state],
        tasks=page[:PAGE_SIZE],
        after=getattr(page[PAGE_SIZE - 1], key) if len(page) > PAGE_SIZE else None,
    )


@requires(Role.ADMIN)
def open_next_review(request: Request, project_id: int) -> HttpResponse:
    project = get_object_or_404(Project, pk=project_id)
    waiting = project.tasks.filter(state=State.REVIEW).order_by("ticket")
    if task := waiting.filter(ticket__gt=_parse_cursor(request)).first():
        return redirect(task)
    messages.info(
        request, "That was the last task in the review queue." if waiting.exists() else "No task needs review."
    )
    return redirect(project)


@requires(Role.ADMIN)
def show_task(request: Request, project_id: int, task_id: int) -> HttpResponse:
    task = get_object_or_404(Task.objects.select_related("project"), project=project_id, pk=task_id)
    if request.method == "POST":
        try:
            answer = orjson.loads(request.POST.get("answer") or "null")
        except orjson.JSONDecodeError:
            raise Refused("The answer is not JSON.") from None
        actions.resolve_task(project_id, task_id, request.user, request.POST.get("outcome", ""), answer)
        if task.state == State.REVIEW:
            return redirect(_build_next_url(task))
        messages.success(request, "The task is saved.")
        return redirect(task)
    opinions = [_describe_assignment(a, task.size) for a in task.assignments.select_related("annotator").order_by("pk")]
    task_card = build_card(task.project, task, range(task.size), task.verdict) | {
        "id": task.pk,
        "settled": str(task.settled_at),
        "rewrites": [opinion["rewrite"] for opinion in opinions],
    }
    context = {
        "project": task.project,
        "task": task,
        "card": task_card,
        "opinions": opinions,
        "onward": _build_next_url(task),
    }
    context |= {
        "storage_prefix": format_storage_prefix(task.project, request.user),
        "progress": ProjectProgress.from_totals(task.project.tally),
    }
    return render(request, "annotate/task.html", context)


def _build_next_url(task: Task) -> str:
    page = "review" if task.state == State.REVIEW else "tasks"
    position = task.ticket if task.state == State.REVIEW else task.pk - 1
    return reverse(f"annotate:{page}", args=[task.project_id], query={"after": position})


def _describe_assignment(assignment: Assignment, size: int) -> dict[str, Any]:
    answer = SubmittedRanking.load(assignment.answer) if assignment.answer else None
    ranks = answer.ranks if answer else ()
    tiers = [
        " = ".join(str(i + 1) for i, response_rank in enumerate(ranks) if response_rank == rank)
        for rank in sorted(set(ranks))
    ]
    ranking = "Good as it is" if ranks and size == 1 else " › ".join(tiers)
    rewrite = answer and {"text": answer.rewrite, "calls": format_tool_calls(answer.rewrite_calls)}
    return {"assignment": assignment, "answer": answer, "ranking": ranking, "rewrite": rewrite}
