"""Deleting logs that are older than LOG_RETENTION_DAYS."""

from datetime import timedelta

from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from webapp.accounts.models import AuditEntry
from webapp.catalog.models import LanguageModel
from webapp.jobs.models import Job, Line, Metric

DELETE_BATCH_SIZE = 1000  # rows in one transaction, so that SQLite's other writers wait little


def delete_expired_logs() -> None:
    """The job that made a model keeps its log and metrics for as long as the model exists."""
    if not settings.LOG_RETENTION_DAYS:
        return
    cutoff = timezone.now() - timedelta(days=settings.LOG_RETENTION_DAYS)
    model_job_ids = LanguageModel.objects.exclude(job=None).values("job")
    expired_jobs = Job.objects.filter(finished__lt=cutoff).exclude(pk__in=model_job_ids)
    _delete_in_batches(Line.objects.filter(job__in=expired_jobs))
    _delete_in_batches(Metric.objects.filter(job__in=expired_jobs))
    _delete_in_batches(AuditEntry.objects.filter(at__lt=cutoff))


def _delete_in_batches(rows: QuerySet[Line] | QuerySet[Metric] | QuerySet[AuditEntry]) -> None:
    while batch := list(rows.values_list("pk", flat=True)[:DELETE_BATCH_SIZE]):
        rows.model.objects.filter(pk__in=batch).delete()
