from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from django.conf import settings
from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.module_loading import import_string

from webapp.jobs.kinds import KINDS

if TYPE_CHECKING:
    from webapp.jobs.options import JobOptions

Options = TypeVar("Options", bound="JobOptions")
LEASE = timedelta(seconds=20)


class Job(models.Model):
    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        DONE = "done"
        FAILED = "failed"
        CANCELLED = "cancelled"

    ACTIVE = (Status.QUEUED, Status.RUNNING)

    kind = models.CharField(max_length=40)
    queue = models.CharField(max_length=16)
    title = models.CharField(max_length=200)
    params = models.JSONField(default=dict)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    after = models.ForeignKey("self", models.PROTECT, null=True, related_name="followers")
    gpus = models.PositiveSmallIntegerField(default=0)  # required; with 0 it runs on a GPU or the CPU
    memory_mb = models.PositiveIntegerField(default=0)  # required of each device

    status = models.CharField(max_length=16, choices=Status, default=Status.QUEUED)
    attempt = models.PositiveIntegerField(default=0)
    stalled = models.PositiveIntegerField(default=0)  # attempts since it last made progress
    outage_started = models.DateTimeField(null=True)  # the first postponement since it last made progress
    not_before = models.DateTimeField(default=timezone.now)
    lease_until = models.DateTimeField(null=True)
    cancel_requested = models.BooleanField(default=False)
    worker = models.CharField(max_length=200, blank=True)

    done = models.FloatField(default=0)
    total = models.FloatField(default=0)
    furthest = models.FloatField(default=0)  # the highest done / total of any attempt
    note = models.CharField(max_length=200, blank=True)
    seconds_left = models.FloatField(null=True)
    state = models.JSONField(default=dict)
    result = models.JSONField(default=dict)
    error = models.TextField(blank=True)

    created = models.DateTimeField(default=timezone.now)
    started = models.DateTimeField(null=True)
    attempt_started = models.DateTimeField(null=True)
    seconds_run = models.FloatField(default=0)  # by the attempts that have ended
    finished = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["status", "queue"]), models.Index(fields=["kind"])]

    def __str__(self) -> str:
        return self.title

    def get_absolute_url(self) -> str:
        return reverse("jobs:detail", args=[self.pk])

    @property
    def active(self) -> bool:
        return self.status in self.ACTIVE

    @property
    def label(self) -> str:
        return KINDS[self.kind].label if self.kind in KINDS else self.kind

    @property
    def seconds(self) -> float | None:
        """How long its attempts have run, without the time that it lay queued, failed or cancelled in between."""
        if self.status == self.Status.RUNNING and self.attempt_started:
            return self.seconds_run + (timezone.now() - self.attempt_started).total_seconds()
        return self.seconds_run if self.started else None

    def get_options(self, schema: type[Options]) -> Options:
        """Return the job's parameters as an instance of `schema`, the class that its kind registered."""
        return schema.from_stored(self.params)

    def list_references(self, kind: str) -> list[Any]:
        """Return the objects of one `kind`, such as "model", that the job's options name."""
        if self.kind not in KINDS:
            return []
        return self.get_options(import_string(KINDS[self.kind].options)).list_references(kind)

    def get_outcome(self) -> dict[str, Any]:
        """Return the job's result, with the fields that its kind's `outcome` function adds."""
        function = KINDS[self.kind].outcome if self.kind in KINDS else ""
        return self.result | (import_string(function)(self) if function else {})

    def summarize(self) -> dict[str, Any]:
        """Return the fields that commands print for this job."""
        fields = {"job": self.pk, "kind": self.kind, "title": self.title, "status": self.status, "error": self.error}
        return self.get_outcome() | fields


class Line(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="lines")
    at = models.DateTimeField(default=timezone.now)
    text = models.TextField()

    def __str__(self) -> str:
        return self.text


class Metric(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="metrics")
    step = models.IntegerField()
    at = models.DateTimeField(default=timezone.now)
    values = models.JSONField()

    class Meta:
        ordering = ["step"]
        constraints = [models.UniqueConstraint(fields=["job", "step"], name="one_metric_per_step")]

    def __str__(self) -> str:
        return f"Step {self.step}"


class WorkerQuerySet(models.QuerySet["Worker"]):
    def filter_alive(self) -> "WorkerQuerySet":
        return self.filter(seen__gt=timezone.now() - LEASE)


class Worker(models.Model):
    name = models.CharField(max_length=200, primary_key=True)
    queues = models.JSONField()
    devices = models.JSONField()  # [{"id": "cpu" or a GPU's UUID, "name": ..., "memory_mb": ...}]
    free_queues = models.JSONField(default=list)  # those in which it has room now
    seen = models.DateTimeField()

    objects = WorkerQuerySet.as_manager()

    def __str__(self) -> str:
        return self.name

    def find_suitable_devices(self, job: Job) -> list[str]:
        large_enough = [device["id"] for device in self.devices if device["memory_mb"] >= job.memory_mb]
        return [device for device in large_enough if device != "cpu" or not job.gpus]

    def can_run(self, job: Job) -> bool:
        return job.queue in self.queues and len(self.find_suitable_devices(job)) >= max(job.gpus, 1)
