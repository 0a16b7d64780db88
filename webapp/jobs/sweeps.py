"""Recovering jobs whose worker or message was lost, and removing what ended jobs leave behind."""

import sqlite3
from contextlib import closing
from datetime import timedelta

from django.conf import settings
from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from webapp.jobs import actions, heartbeat, leases
from webapp.jobs.models import Job, Worker
from webapp.storage import files

Status = Job.Status
WORKING_FILE_RETENTION = timedelta(days=7)


def recover_jobs() -> None:
    now = timezone.now()
    for job in Job.objects.filter(status=Status.RUNNING, lease_until__lt=now):
        if heartbeat.is_beating(job.worker):
            continue
        with transaction.atomic():  # The lease may have been renewed while this waited for the lock.
            if leases.select_owned_row(job).select_for_update().filter(lease_until__lt=now).exists():
                leases.interrupt(job, "The job's worker stopped answering.")
    orphans = Job.objects.filter(status=Status.QUEUED, after__status__in=(Status.FAILED, Status.CANCELLED))
    if orphans.exists():
        orphans.update(status=Status.CANCELLED, finished=now, error="The job before it did not succeed.")
    workers = list(Worker.objects.filter_alive())
    announced = set()
    for job in actions.list_ready_jobs()[:200]:
        if job.queue not in announced and any(job.queue in w.free_queues and w.can_run(job) for w in workers):
            actions.notify_workers(job)
            announced.add(job.queue)


def clean_up() -> None:
    cutoff = timezone.now() - WORKING_FILE_RETENTION
    Worker.objects.filter(seen__lt=timezone.now() - timedelta(hours=1)).delete()
    heartbeat.delete_stale_heartbeats()
    with_files = {int(key.split("/")[1]) for key in files.walk("jobs")}
    for job in Job.objects.filter(Q(status=Status.DONE) | Q(finished__lt=cutoff), pk__in=with_files):
        files.delete(f"jobs/{job.pk}")
    if not Job.objects.filter(status__in=Job.ACTIVE, created__lt=cutoff).exists():
        for key in list(files.walk("uploads")):
            if default_storage.get_modified_time(key) < cutoff:
                files.delete_upload(key)
    _delete_delivered_messages()


def _delete_delivered_messages() -> None:
    """Kombu's SQL transport only marks them."""
    if not settings.BROKER_FILE.exists():
        return
    with closing(sqlite3.connect(settings.BROKER_FILE, timeout=30)) as broker, broker:
        broker.execute("DELETE FROM kombu_message WHERE NOT visible")
