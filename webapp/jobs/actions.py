import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from inference.errors import NotFound, Refused, Unavailable
from webapp.accounts import idempotency
from webapp.accounts.models import User
from webapp.http.pages import format_count
from webapp.jobs import leases
from webapp.jobs.kinds import KINDS
from webapp.jobs.models import Job, Worker
from webapp.runtime import addresses

if TYPE_CHECKING:
    from webapp.jobs.options import JobOptions

logger = logging.getLogger(__name__)
Status = Job.Status
NO_WORKER = "No worker is running. Start one with `whetstone serve` or `whetstone worker`."


@transaction.atomic
def submit(
    kind: str,
    title: str,
    options: "JobOptions",
    *,
    user: User | None = None,
    after: Job | None = None,
    gpus: int = 0,
    memory_mb: int = 0,
) -> Job:
    """Queue a job. With `after`, it waits for that job and is cancelled if that one does not succeed."""
    job = Job.objects.create(
        kind=kind,
        queue=KINDS[kind].queue,
        title=title[:200],
        params=options.model_dump(mode="json"),
        user=user,
        after=after,
        gpus=gpus,
        memory_mb=memory_mb,
    )
    idempotency.record_job(job.pk)
    transaction.on_commit(partial(notify_workers, job))
    return job


def notify_workers(job: Job) -> None:
    """Tell the workers to look at a job. The row is what counts: the sweeper repeats a message that gets lost."""
    from webapp.celery import app  # Celery takes a tenth of a second to import, and most commands do without it.

    try:
        with app.connection_for_write() as broker:
            broker.ensure_connection(max_retries=0)
            app.send_task("look", [job.pk], queue=job.queue, connection=broker, expires=300)
    except Exception as error:  # Each transport has errors of its own.
        logger.warning("The broker did not take the message for job %s: %s", job.pk, type(error).__name__)


def find_job(job_id: int) -> Job:
    if job := Job.objects.filter(pk=job_id).first():
        return job
    raise NotFound(f"There is no job {job_id}.")


def list_ready_jobs() -> QuerySet[Job]:
    """Return the queued jobs that need only a worker, oldest first."""
    unblocked = Q(after=None) | Q(after__status=Status.DONE)
    return Job.objects.filter(unblocked, status=Status.QUEUED, not_before__lte=timezone.now()).order_by("pk")


def cancel(job: Job) -> None:
    """A queued job ends now. A running one is ended by its worker within a few seconds."""
    rows = Job.objects.filter(pk=job.pk)
    ended = rows.filter(status=Status.QUEUED).update(status=Status.CANCELLED, finished=timezone.now())
    if not ended and not rows.filter(status=Status.RUNNING).update(cancel_requested=True):
        raise Refused(f"Job {job.pk} has already ended.")
    job.refresh_from_db()


@transaction.atomic
def resume(job: Job) -> None:
    """Queue a failed or cancelled job again, with those chained after it. It goes on from its saved state."""
    stopped_statuses = (Status.FAILED, Status.CANCELLED)
    if job.after and job.after.status in stopped_statuses:
        raise Refused(f"Job {job.pk} follows job {job.after.pk}. Resume that one.")
    reset_fields = {"status": Status.QUEUED, "cancel_requested": False, "error": "", "finished": None}
    if not Job.objects.filter(pk=job.pk, status__in=stopped_statuses).update(**reset_fields, **leases.PROGRESS_FIELDS):
        raise Refused(f"Only a failed or cancelled job can be resumed, and job {job.pk} is {job.status}.")
    job.refresh_from_db()
    for follower in job.followers.filter(status=Status.CANCELLED):
        resume(follower)
    transaction.on_commit(partial(notify_workers, job))


def describe_wait_reason(job: Job) -> str:
    if job.status != Status.QUEUED:
        return ""
    if job.after and job.after.status != Status.DONE:
        return f"Waits for “{job.after}”."
    if job.outage_started and job.not_before > timezone.now():
        return f"{job.note} It will try again at {timezone.localtime(job.not_before):%H:%M:%S}."
    workers = list(Worker.objects.filter_alive())
    if not workers:
        return NO_WORKER
    if not any(worker.can_run(job) for worker in workers):
        needs = [f"the {job.queue} queue"]
        if job.gpus:
            needs.append(format_count(job.gpus, "GPU"))
        if job.memory_mb:
            needs.append(f"a device with {job.memory_mb:,} MB")
        return f"No running worker can take this job. It needs {' and '.join(needs)}."
    jobs_ahead = Job.objects.filter(status=Status.QUEUED, queue=job.queue, pk__lt=job.pk).count()
    return f"Number {jobs_ahead + 1} in the queue."


def require_worker() -> None:
    """Raise `Unavailable` unless a worker is alive. Waits up to 15 s for one that is starting."""
    deadline = time.monotonic() + (15 if addresses.read_address("web") else 0)
    while not Worker.objects.filter_alive().exists():
        if time.monotonic() > deadline:
            raise Unavailable(NO_WORKER)
        time.sleep(0.2)


def wait_for_job(job: Job, on_progress: Callable[[float, float, str], None] | None = None) -> Job:
    """Block until the job has succeeded, or raise `Refused` with the reason why it did not."""
    while True:
        job.refresh_from_db()
        if job.status == Status.DONE:
            return job
        if not job.active:
            raise Refused(job.error or f"Job {job.pk} was cancelled.")
        if on_progress:
            on_progress(job.done, job.total, describe_wait_reason(job) or job.note or job.title)
        time.sleep(0.25)
