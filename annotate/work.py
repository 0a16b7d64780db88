"""What an annotator does: take tasks, answer, skip, amend. Each call is one short transaction."""

from dataclasses import dataclass
from typing import Any

from django.db.models import Q
from django.utils import timezone

from annotate import leases, ledger, results
from annotate.answers import MAX_COMMENT, MAX_REWRITE, parse_answer
from annotate.models import Assignment, Project, Task
from inference.errors import NotFound, Refused

State, Status = Task.State, Assignment.Status

MAX_SECONDS = 3600
MAX_DRAFT = 4 * (2 * MAX_REWRITE + MAX_COMMENT)  # a draft may run over, so that there is something to shorten
GONE = "This task no longer exists. Its owner may have withdrawn it."
ANSWERED_ELSEWHERE = (
    "You have answered this task in another tab. Submit again to replace that answer, or press Esc to keep it."
)


@dataclass(frozen=True, slots=True)
class LeasedTasks:
    project: Project
    leases: list[Assignment]
    late: bool = False  # the answer just given has no vote


def check_member(project: Project, user: Any) -> None:
    if not project.everyone and not Project.objects.open_to(user).filter(pk=project.pk).exists():
        raise NotFound("You are not a member of this project.")


def get_assignment(project_id: int, user: Any, assignment_id: int) -> Assignment:
    try:
        return Assignment.objects.get(pk=assignment_id, project=project_id, annotator=user)
    except Assignment.DoesNotExist:
        raise NotFound(GONE) from None


def check_not_archived(project: Project) -> None:
    if project.archived:
        raise Refused("This project is archived, so its answers cannot change.")


def _get_assigned_task(project: Project, user: Any, assignment_id: int) -> Task:
    check_member(project, user)
    check_not_archived(project)
    try:
        return Task.objects.get(assignments=assignment_id, assignments__annotator=user.pk, project=project.pk)
    except Task.DoesNotExist:
        raise NotFound(GONE) from None


def lease_tasks(project_id: int, user: Any) -> LeasedTasks:
    with ledger.lock_project(project_id) as project:
        check_member(project, user)
        return LeasedTasks(project, leases.acquire_leases(project, user.pk))


def submit_answer(
    project_id: int, user: Any, assignment_id: int, data: object, seconds: float = 0, revision: int | None = None
) -> LeasedTasks:
    """Save an answer given in the order shown, and lease the next task. Sending it twice saves it once.

    With `revision`, it replaces only the answer of that `Assignment.revision`, which is the one that the page showed.
    """
    with ledger.lock_project(project_id) as project:
        task = _get_assigned_task(project, user, assignment_id)
        displayed_ranking = parse_answer(data, task.content, project.criteria)
        with ledger.update_task(project, task) as assignments:
            assignment = next(a for a in assignments if a.pk == assignment_id)
            ranking, now = displayed_ranking.to_task_order(assignment.order), timezone.now()
            if assignment.answer is None:
                assignment.finished, assignment.seconds = now, min(max(seconds, 0), MAX_SECONDS)
            elif assignment.answer != ranking.dump():
                if revision not in (None, assignment.revision):
                    raise Refused(ANSWERED_ELSEWHERE)
                assignment.earlier.append({**assignment.answer, "until": now.isoformat()})
            others = sum(a.status in (Status.LEASED, Status.ANSWERED) for a in assignments)
            has_capacity = others < project.overlap or task.state == State.GOLD
            has_slot = has_capacity or assignment.status in (Status.LEASED, Status.ANSWERED)
            assignment.status = Status.ANSWERED if has_slot else Status.LATE
            assignment.answer, assignment.draft = ranking.dump(), ""
            assignment.save(update_fields=["status", "answer", "earlier", "draft", "finished", "seconds"])
        if has_slot and task.state != State.DROPPED:
            results.publish_judgment(task, assignment, ranking)
        return LeasedTasks(project, leases.acquire_leases(project, user.pk), late=not has_slot)


def skip_task(project_id: int, user: Any, assignment_id: int) -> LeasedTasks:
    """Leave the task to others. Its draft stays, in case the person goes back to it."""
    with ledger.lock_project(project_id) as project:
        with ledger.update_task(project, _get_assigned_task(project, user, assignment_id)) as assignments:
            assignment = next(a for a in assignments if a.pk == assignment_id)
            if assignment.status in (Status.LEASED, Status.EXPIRED):
                assignment.status, assignment.finished = Status.SKIPPED, timezone.now()
                assignment.save(update_fields=["status", "finished"])
        return LeasedTasks(project, leases.acquire_leases(project, user.pk))


def save_draft(project: Project, user: Any, assignment_id: int, draft: object) -> None:
    """A draft also shows that the person is still at work, so it renews the lease."""
    if not isinstance(draft, str) or "\0" in draft or len(draft) > MAX_DRAFT:
        raise Refused(f"The draft was not saved. A rewrite has at most {MAX_REWRITE:,} characters.")
    assignment = Assignment.objects.filter(pk=assignment_id, project=project, annotator=user)
    if not assignment.update(draft=draft, expires=leases.compute_expiry(project)):
        raise NotFound(GONE)


def list_expired_drafts(project: Project, user: Any) -> list[Assignment]:
    """What the person began and did not finish before the task went to somebody else."""
    lapsed = Assignment.objects.filter(annotator=user, project=project, finished=None, status=Status.EXPIRED)
    return list(lapsed.exclude(draft="").exclude(task__state=State.DROPPED).select_related("task").order_by("pk")[:5])


def find_previous_assignment(project_id: int, user: Any, before: int | None) -> Assignment | None:
    """The task that the person answered or skipped last, or the one before `before`."""
    finished = Assignment.objects.filter(project=project_id, annotator=user, finished__isnull=False)
    if before is not None and (limit := get_assignment(project_id, user, before).finished):
        finished = finished.filter(finished__lt=limit)
    return finished.exclude(task__state=State.DROPPED).select_related("task").order_by("-finished").first()


def release_user_leases(project_id: int, user: Any) -> None:
    """Give the person's leases back now, so that others need not wait for them to expire."""
    with ledger.lock_project(project_id) as project:
        leases.release_leases(project, Q(annotator=user.pk))
