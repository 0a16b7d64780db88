from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from ninja import Schema

from webapp.accounts.access import Request
from webapp.api.routing import JobOut, Router
from webapp.jobs import actions
from webapp.jobs.models import Job, Line, Metric

router = Router()


class LineOut(Schema):
    at: datetime
    text: str


class MetricOut(Schema):
    step: int
    values: dict[str, Any]


@router.get("", response=list[JobOut])
def list_jobs(request: Request, status: Job.Status | None = None, kind: str | None = None) -> QuerySet[Job]:
    """Newest first."""
    filters = {name: value for name, value in {"status": status, "kind": kind}.items() if value}
    return Job.objects.filter(**filters).select_related("after").prefetch_related("followers").order_by("-pk")


@router.get("/{int:job}", response=JobOut)
def get_job(request: Request, job: int) -> Job:
    return actions.find_job(job)


@router.get("/{int:job}/log", response=list[LineOut])
def list_job_log(request: Request, job: int) -> QuerySet[Line]:
    return actions.find_job(job).lines.order_by("pk")


@router.get("/{int:job}/metrics", response=list[MetricOut])
def list_job_metrics(request: Request, job: int) -> QuerySet[Metric]:
    return actions.find_job(job).metrics.all()


@router.post("/{int:job}/cancel", response=JobOut)
def cancel_job(request: Request, job: int) -> Job:
    job_row = actions.find_job(job)
    actions.cancel(job_row)
    return job_row


@router.post("/{int:job}/resume", response=JobOut)
def resume_job(request: Request, job: int) -> Job:
    """A failed or cancelled job goes on from its last checkpoint."""
    job_row = actions.find_job(job)
    actions.resume(job_row)
    return job_row
