"""The one way to change a task, which keeps its state and the project's totals in step with its assignments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from django.db import transaction

from annotate import tally
from annotate.consensus import compute_consensus, count_required_answers
from annotate.gold import get_human_answers
from annotate.models import Assignment, Project, Task, get_voting_answers
from inference.errors import NotFound
from webapp.accounts.models import Role, User
from webapp.datasets import sharing

State, Status = Task.State, Assignment.Status

SKIP_LIMIT = 3  # a task that this many people skip goes to review, as does one that nobody else can take
AVAILABLE = (State.RETURNED, State.OPEN)
FINISHED = (State.DONE, State.REVIEW, State.SETTLED)
FIXED = (State.SAMPLING, State.SETTLED, State.GOLD, State.DROPPED)  # no answer moves a task out of these


@contextmanager
def lock_project(project_id: int) -> Iterator[Project]:
    """A short transaction in which nobody else changes the project or its tasks.

    PostgreSQL locks the project's row. SQLite ignores that, and has one writer from the start of each transaction.
    """
    with transaction.atomic():
        try:
            project = Project.objects.select_for_update(no_key=True).get(pk=project_id)
        except Project.DoesNotExist:
            raise NotFound("This project was deleted.") from None
        before = dict(project.tally), dict(project.tickets)
        yield project
        if (project.tally, project.tickets) != before:
            Project.objects.filter(pk=project_id).update(tally=project.tally, tickets=project.tickets)


def add_totals(project: Project, amounts: Mapping[str, int]) -> None:
    for key, amount in amounts.items():
        if total := project.tally.get(key, 0) + amount:
            project.tally[key] = total
        else:
            project.tally.pop(key, None)


def allocate_ticket(project: Project, lane: str) -> int:
    project.tickets[lane] = project.tickets.get(lane, 0) + 1
    return project.tickets[lane]


def move_task(project: Project, task: Task, state: str) -> None:
    """To the back of the lane of `state`, where everybody has yet to pass it."""
    task.state, task.ticket = state, allocate_ticket(project, state)


@contextmanager
def update_task(project: Project, task: Task, *fields: str) -> Iterator[list[Assignment]]:
    """Gives the task's assignments to change and save. Then saves its state, and the other `fields` that are named."""
    assignments = list(Assignment.objects.filter(task=task))
    before, previous_position = tally.of_task(task, assignments), (task.state, task.ticket)
    yield assignments
    if task.state not in FIXED:
        state = _compute_state(project, task, assignments)
        if state != task.state and not (state == State.RETURNED and task.state == State.OPEN):
            move_task(project, task, state)
    if fields or (task.state, task.ticket) != previous_position:
        Task.objects.filter(pk=task.pk).update(**{name: getattr(task, name) for name in ("state", "ticket", *fields)})
    difference = tally.of_task(task, assignments)
    difference.subtract(before)
    add_totals(project, difference)
    if task.exchange_id and task.state in (*FINISHED, State.DROPPED):
        _report_review(project, task, task.exchange_id, assignments)


def _compute_state(project: Project, task: Task, assignments: list[Assignment]) -> str:
    answers, size = list(get_voting_answers(assignments).values()), task.size
    statuses = [assignment.status for assignment in assignments]
    required_count = count_required_answers(answers, size, project.overlap, project.adaptive)
    flagged, skips = any(answer.flagged for answer in answers), statuses.count(Status.SKIPPED)
    if flagged and task.state == State.REVIEW:  # whatever the overlap has become
        return State.REVIEW
    if len(answers) >= required_count:
        return State.REVIEW if flagged or compute_consensus(answers, size).disputed else State.DONE
    if skips >= SKIP_LIMIT or (
        skips and Status.LEASED not in statuses and not _has_remaining_annotator(project, assignments)
    ):
        return State.REVIEW
    return State.IN_PROGRESS if len(answers) + statuses.count(Status.LEASED) >= required_count else State.RETURNED


def _has_remaining_annotator(project: Project, assignments: list[Assignment]) -> bool:
    """Whether an annotator of the project has yet to see the task. Admins may work on it, but are not waited for."""
    team = User.objects.filter(role=Role.ANNOTATOR) if project.everyone else project.members.all()
    seen = [assignment.annotator_id for assignment in assignments if assignment.status != Status.EXPIRED]
    return team.filter(is_active=True).exclude(pk__in=seen).exists()


def _report_review(project: Project, task: Task, exchange_id: int, assignments: list[Assignment]) -> None:
    answers = get_human_answers(task, assignments)
    bad = any(compute_consensus(answers, task.size).bad)
    # A disliked answer is confirmed as a bad example by its rewrite. Bad with no rewrite may mean that it is private.
    confirmed = not bad if project.kind == Project.Kind.APPROVE else bad and any(answer.written for answer in answers)
    approved = confirmed and task.state in (State.DONE, State.SETTLED)
    reviewer = task.settled_by or next((a.annotator for a in get_voting_answers(assignments)), None)
    sharing.review(exchange_id, reviewer, approve=approved)


def discard_task(project: Project, task: Task) -> None:
    """Delete the task with its answers."""
    parts = tally.of_task(task, list(Assignment.objects.filter(task=task)))
    add_totals(project, {key: -amount for key, amount in parts.items()})
    task.delete()
