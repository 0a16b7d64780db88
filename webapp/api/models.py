import secrets
import time
from datetime import timedelta
from functools import partial
from typing import Any

import orjson
from django.db import models, transaction
from django.db.models.signals import post_delete
from django.dispatch import receiver
from django.utils import timezone

from webapp.accounts.models import User
from webapp.catalog.models import Revision
from webapp.jobs.models import Job
from webapp.storage import files


def generate_id(prefix: str) -> str:
    """An id in OpenAI's style that sorts after all earlier ones."""
    return f"{prefix}-{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"


class UploadedFile(models.Model):
    """A file of /v1/files. All admins share them."""

    public_id = models.CharField(max_length=40, unique=True)
    filename = models.CharField(max_length=255)
    purpose = models.CharField(max_length=20)
    size = models.PositiveBigIntegerField()
    stored = models.CharField(max_length=300)  # a storage key
    created = models.DateTimeField(default=timezone.now)
    expires = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.filename


@receiver(post_delete, sender=UploadedFile)
def _delete_stored_file(instance: UploadedFile, **kwargs: Any) -> None:
    transaction.on_commit(partial(files.delete_upload, instance.stored))


def delete_expired_rows() -> None:
    DeletedCompletion.objects.filter(deleted__lt=timezone.now() - timedelta(days=1)).delete()
    UploadedFile.objects.filter(expires__lt=timezone.now()).delete()


class FineTuningJob(models.Model):
    """A job of /v1/fine_tuning/jobs: one of ours that imports the files, and the training job that it queues."""

    public_id = models.CharField(max_length=40, unique=True)
    importing = models.OneToOneField(Job, models.CASCADE, related_name="+")
    request = models.JSONField()  # the fields of the job object that the request fixed

    def __str__(self) -> str:
        return self.public_id

    def list_jobs(self) -> list[Job]:
        return [self.importing, *self.importing.followers.all()]


class Rating(models.TextChoices):
    UP = "up"
    DOWN = "down"


class StoredCompletion(models.Model):
    """A chat completion that was asked for with `store=true`, and its owner's feedback on one of its choices."""

    public_id = models.CharField(max_length=64, unique=True)
    user = models.ForeignKey(User, models.CASCADE, related_name="+")
    model = models.CharField(max_length=100, db_index=True)  # that answered
    revision = models.ForeignKey(Revision, models.SET_NULL, null=True, related_name="+")  # if a deployment was called
    created = models.DateTimeField(default=timezone.now)
    prompt = models.TextField()  # the start of the last user message, without retrieved passages
    search_text = models.TextField(default="")  # `prompt`, normalized
    size = models.PositiveIntegerField(default=0)  # bytes of the request and the completion
    # JSON as text, since PostgreSQL's JSON columns refuse the NUL that a model may write.
    request_json = models.TextField()
    completion_json = models.TextField()

    choice = models.PositiveSmallIntegerField(default=0)
    rating = models.CharField(max_length=4, choices=Rating, blank=True)
    correction = models.TextField(blank=True)

    # A candidate's reply to a copy of the request, which the caller never sees.
    shadow_revision = models.ForeignKey(Revision, models.SET_NULL, null=True, related_name="+")
    shadow_json = models.TextField(blank=True)  # the fields of training.records.Response
    shadow_agrees = models.BooleanField(null=True)  # it has the same text and tool calls as the first choice

    class Meta:
        indexes = [models.Index(fields=["user", "id", "size"]), models.Index(fields=["created"])]

    def __str__(self) -> str:
        return self.public_id

    @property
    def request(self) -> dict[str, Any]:
        return orjson.loads(self.request_json)

    @property
    def completion(self) -> dict[str, Any]:
        return orjson.loads(self.completion_json)

    @property
    def answer(self) -> dict[str, Any]:
        """The message that the feedback is about."""
        return self.completion["choices"][self.choice]["message"]

    @property
    def metadata(self) -> dict[str, str]:
        return {tag.key: tag.value for tag in self.tags.all()}


class DeletedCompletion(models.Model):
    """Where a deleted completion stood, so that a client that deletes as it pages can use its id as a cursor."""

    public_id = models.CharField(max_length=64, primary_key=True)
    position = models.BigIntegerField()
    deleted = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.public_id


class StorageUsage(models.Model):
    """An upper bound on the bytes of a user's stored completions. It is recounted when it reaches the quota."""

    user = models.OneToOneField(User, models.CASCADE, primary_key=True, related_name="+")
    byte_count = models.BigIntegerField()

    def __str__(self) -> str:
        return f"{self.byte_count:,} bytes"


class Tag(models.Model):
    """One pair of a stored completion's `metadata`."""

    completion = models.ForeignKey(StoredCompletion, models.CASCADE, related_name="tags")
    key = models.CharField(max_length=64)
    value = models.CharField(max_length=512)

    class Meta:
        indexes = [models.Index(fields=["key", "value"])]

    def __str__(self) -> str:
        return f"{self.key}={self.value}"
