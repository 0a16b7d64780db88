"""The database row of a reply, and its lease."""

import secrets
import time
from typing import Any

from django.apps import apps
from django.db import models

from inference.messages import Message, make_assistant_message

LEASE_SECONDS = 10.0


class Status(models.TextChoices):
    WRITING = "writing"
    DONE = "done"
    LENGTH = "length"  # cut off by the token limit or the end of the context
    STOPPED = "stopped"
    FAILED = "failed"  # `error` says why
    INTERRUPTED = "interrupted"  # its web process died


class Reply(models.Model):
    """A model's message, saved as it is generated. A subclass with a `Meta` of its own inherits from `Reply.Meta`."""

    text = models.TextField(blank=True)  # the answer
    reasoning = models.TextField(blank=True)
    tool_calls = models.JSONField(default=list)
    status = models.CharField(max_length=12, choices=Status, default=Status.DONE)
    error = models.TextField(blank=True)

    lease = models.FloatField(null=True)  # when it runs out, in seconds since 1970; None unless it is being written
    writer = models.CharField(max_length=16, blank=True)  # only whoever holds this value may write
    stop_requested = models.BooleanField(default=False)

    prompt_tokens = models.PositiveIntegerField(default=0)
    completion_tokens = models.PositiveIntegerField(default=0)
    dropped_messages = models.PositiveIntegerField(default=0)
    tokens_per_second = models.FloatField(null=True)

    class Meta:
        abstract = True
        indexes = [models.Index(fields=["lease"], condition=models.Q(lease__isnull=False), name="%(class)s_leased")]

    @property
    def is_writing(self) -> bool:
        return self.status == Status.WRITING

    @property
    def message(self) -> Message:
        return make_assistant_message(self.text, self.reasoning, self.tool_calls)


def sanitize_text(text: str) -> str:
    """Return text without the characters that databases reject: NUL and lone surrogates."""
    return text.replace("\0", "").encode(errors="replace").decode()


def make_lease_fields() -> dict[str, Any]:
    """The fields with which to create or update a row before `writing.start`."""
    lease = time.time() + LEASE_SECONDS
    return {
        "status": Status.WRITING,
        "error": "",
        "lease": lease,
        "writer": secrets.token_hex(8),
        "stop_requested": False,
    }


def mark_interrupted() -> None:
    """A writer that was only delayed keeps its right to the row, and takes it back with its next save."""
    for model in apps.get_models():
        if issubclass(model, Reply):
            expired = model._default_manager.filter(lease__lt=time.time())
            if expired.exists():  # so that an idle server never takes SQLite's write lock
                expired.update(status=Status.INTERRUPTED, lease=None)
