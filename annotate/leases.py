"""Who works on what. Every function here runs inside `ledger.locked`.

Tasks wait in lanes, in the order of their tickets, and the project remembers how far each person has come along each
lane. So finding a task is one step along an index, even for somebody who is 100,000 tasks ahead of the others.
"""

import random
from datetime import datetime, timedelta

from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from annotate import ledger
from annotate.models import Assignment, Project, Task

State, Status = Task.State, Assignment.Status

LEASES_PER_ANNOTATOR = 2  # the task on the screen, and the one loaded behind it


def compute_expiry(project: Project) -> datetime:
    return timezone.now() + timedelta(minutes=project.lease_minutes)


def acquire_leases(project: Project, annotator_id: int) -> list[Assignment]:
    """The person's leases, oldest first, after taking new ones as far as there is work."""
    now, expires = timezone.now(), compute_expiry(project)
    leases = Assignment.objects.filter(
        Q(annotator=annotator_id) | Q(expires__lte=now), project=project, status=Status.LEASED
    )
    active_leases = []
    for lease in sorted(leases, key=lambda lease: lease.pk):
        if lease.annotator_id == annotator_id:
            active_leases.append(lease)
        else:
            _expire_lease(project, lease)
    # Renewing costs a write, so it waits until a tenth of the time is used.
    if aged := [lease.pk for lease in active_leases if lease.expires < expires - (expires - now) / 10]:
        Assignment.objects.filter(pk__in=aged).update(expires=expires)
    while (
        len(active_leases) < LEASES_PER_ANNOTATOR
        and not (project.paused or project.archived)
        and (new_lease := _acquire_lease(project, annotator_id))
    ):
        active_leases.append(new_lease)
    return active_leases


def release_leases(project: Project, condition: Q) -> None:
    for lease in Assignment.objects.filter(condition, project=project, status=Status.LEASED):
        _expire_lease(project, lease)


def _expire_lease(project: Project, lease: Assignment) -> None:
    with ledger.update_task(project, lease.task) as assignments:
        assignment = assignments[assignments.index(lease)]
        assignment.status = Status.EXPIRED
        assignment.save(update_fields=["status"])
        if lease.task.state in (State.GOLD, *ledger.AVAILABLE):  # a new ticket, or its holder would never see it again
            ledger.move_task(project, lease.task, State.GOLD if lease.task.state == State.GOLD else State.RETURNED)


def _acquire_lease(project: Project, annotator_id: int) -> Assignment | None:
    while task := _choose_task(project, annotator_id):
        project.tickets[f"{task.state} {annotator_id}"] = task.ticket
        with ledger.update_task(project, task) as assignments:
            lease = next((a for a in assignments if a.annotator_id == annotator_id), None)
            if lease is None:
                size = task.size
                lease = Assignment(project=project, annotator_id=annotator_id, order=random.sample(range(size), size))
                assignments.append(lease)
            elif lease.status != Status.EXPIRED:
                # It came back to a lane after this person had it. There may be many such: pass them in one query.
                _skip_seen_tasks(project, annotator_id, task.state)
                continue
            lease.task, lease.status, lease.expires = task, Status.LEASED, compute_expiry(project)
            lease.save()
        return lease
    return None


def _choose_task(project: Project, annotator_id: int) -> Task | None:
    """Gold comes at random, and only while there is other work, so that nobody can tell which tasks are gold."""
    task = _find_next_task(project, annotator_id, State.RETURNED) or _find_next_task(project, annotator_id, State.OPEN)
    if task and random.random() * 100 < project.gold_percent:
        return _find_next_task(project, annotator_id, State.GOLD) or task
    return task


def _find_next_task(project: Project, annotator_id: int, lane: str) -> Task | None:
    passed, last = project.tickets.get(f"{lane} {annotator_id}", 0), project.tickets.get(lane, 0)
    if passed == last:
        return None
    task = Task.objects.filter(project=project, state=lane, ticket__gt=passed).order_by("ticket").first()
    if task is None:
        project.tickets[f"{lane} {annotator_id}"] = last
    return task


def _skip_seen_tasks(project: Project, annotator_id: int, lane: str) -> None:
    seen = Assignment.objects.filter(task=OuterRef("pk"), annotator=annotator_id).exclude(status=Status.EXPIRED)
    ahead = Task.objects.filter(
        ~Exists(seen), project=project, state=lane, ticket__gt=project.tickets[f"{lane} {annotator_id}"]
    )
    unseen = ahead.order_by("ticket").values_list("ticket", flat=True).first()
    project.tickets[f"{lane} {annotator_id}"] = unseen - 1 if unseen else project.tickets[lane]
