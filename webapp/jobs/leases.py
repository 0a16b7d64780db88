"""How a job moves between states. Every move is one conditional UPDATE, so of two that race, one wins."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import F, QuerySet
from django.utils import timezone

from webapp.jobs.models import LEASE, Job, Line

MAX_STALLED = 3
MIN_RETRY_DELAY = timedelta(seconds=10)
MAX_RETRY_DELAY = timedelta(minutes=5)
MAX_OUTAGE = timedelta(hours=6)
PROGRESS_FIELDS = {"stalled": 0, "outage_started": None}  # what progress resets
Status = Job.Status


def select_owned_row(job: Job) -> QuerySet[Job]:
    """Return a queryset of the job's row, which is empty once this attempt no longer owns it."""
    return Job.objects.filter(pk=job.pk, attempt=job.attempt, status=Status.RUNNING)


def claim(job: Job, worker: str) -> bool:
    now = timezone.now()
    claimed = Job.objects.filter(pk=job.pk, attempt=job.attempt, status=Status.QUEUED).update(
        status=Status.RUNNING,
        attempt=F("attempt") + 1,
        stalled=F("stalled") + 1,
        worker=worker,
        lease_until=now + LEASE,
        started=job.started or now,
        attempt_started=now,
        seconds_left=None,
    )
    if claimed:
        job.attempt, job.attempt_started = job.attempt + 1, now
    return bool(claimed)


def renew(job: Job) -> bool:
    """Extend the lease. Return False if the attempt was cancelled, has ended or has lost its lease."""
    return bool(select_owned_row(job).filter(cancel_requested=False).update(lease_until=timezone.now() + LEASE))


def finish(job: Job, status: str, **fields: Any) -> bool:
    now = timezone.now()
    return _close_attempt(job, now, status=status, finished=now, **fields)


def interrupt(job: Job, reason: str) -> None:
    """End an attempt that did not finish the job, and queue another unless it was cancelled or keeps stalling."""
    current = select_owned_row(job).first()
    if current is None:
        return
    if current.stalled >= MAX_STALLED:
        _abandon_attempt(current, f"{reason} Gave up after {MAX_STALLED} attempts without progress.")
    else:
        _requeue(current, f"{reason} The job will go on from where it last saved.")


def postpone(job: Job, reason: str) -> None:
    """End an attempt because a service is down. It does not count as stalled, and the next one waits longer."""
    current, now = select_owned_row(job).first(), timezone.now()
    if current is None:
        return
    outage_started = current.outage_started or now
    if now - outage_started > MAX_OUTAGE:
        _abandon_attempt(current, f"{reason} Gave up after {MAX_OUTAGE // timedelta(hours=1)} hours without progress.")
        return
    delay = min(max((now - outage_started) / 2, MIN_RETRY_DELAY), MAX_RETRY_DELAY)
    message = f"{reason} The job will try again in {delay.total_seconds():.0f} seconds."
    fields = {"stalled": max(current.stalled - 1, 0), "outage_started": outage_started, "not_before": now + delay}
    _requeue(current, message, note=reason[:200], **fields)


def _requeue(job: Job, message: str, **fields: Any) -> None:
    if job.cancel_requested:
        _abandon_attempt(job, "")
    elif _close_attempt(job, _estimate_attempt_end(job), status=Status.QUEUED, **fields):
        Line.objects.create(job=job, text=message)


def _abandon_attempt(job: Job, error: str) -> None:
    outcome = {"status": Status.CANCELLED} if job.cancel_requested else {"status": Status.FAILED, "error": error}
    _close_attempt(job, _estimate_attempt_end(job), finished=timezone.now(), **outcome)


def _estimate_attempt_end(job: Job) -> datetime:
    """A worker's death may go unnoticed for a long time, but its attempt ran until the lease ended at most."""
    now = timezone.now()
    return min(now, job.lease_until or now)


def _close_attempt(job: Job, ended_at: datetime, **fields: Any) -> bool:
    seconds = max(0, (ended_at - (job.attempt_started or ended_at)).total_seconds())
    return bool(
        select_owned_row(job).update(
            seconds_run=F("seconds_run") + seconds, lease_until=None, seconds_left=None, **fields
        )
    )
