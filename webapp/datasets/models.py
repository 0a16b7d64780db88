from typing import Any

from django.conf import settings
from django.db import models
from django.urls import reverse

from training.records import Record, from_json

MAX_NAME = 100


class DatasetKind(models.TextChoices):
    PROMPTS = "prompts"
    INSTRUCTIONS = "instructions"
    PREFERENCES = "preferences"
    TEXT = "text", "Plain text"


class Labels(models.TextChoices):
    """Who wrote or ranked the responses."""

    PEOPLE = "people", "Labelled by people"
    MODEL = "model", "Model-labelled"
    MIXED = "mixed", "Partly by people, partly model-labelled"
    UNKNOWN = "unknown", "Not stated"


class VersionQuerySet(models.QuerySet["Version"]):
    def published(self) -> "VersionQuerySet":
        return self.filter(number__isnull=False)

    def test_sets(self) -> "VersionQuerySet":
        return self.filter(is_test_set=True)

    def trainable(self) -> "VersionQuerySet":
        return self.filter(is_test_set=False)


class Version(models.Model):
    """Records that never change. A dataset is the versions that share a name."""

    name = models.CharField(max_length=MAX_NAME)
    number = models.PositiveIntegerField(null=True)  # None while it is being written, and nobody sees it
    layout = models.PositiveSmallIntegerField(default=1)  # of the lines in its blocks
    kind = models.CharField(max_length=20, choices=DatasetKind)
    content_hash = models.CharField(max_length=64)
    records = models.PositiveIntegerField(default=0)
    pairs = models.PositiveBigIntegerField(default=0)
    held_out = models.PositiveIntegerField(default=0)  # records, at the default fraction
    size = models.PositiveBigIntegerField(default=0)  # bytes
    labels = models.CharField(max_length=20, choices=Labels, default=Labels.UNKNOWN)
    is_test_set = models.BooleanField(default=False)  # scored whole and never trained on; equal for all of a name
    sources = models.JSONField(default=list)  # a line of text each
    filters = models.JSONField(default=list)  # a line of text each
    statistics = models.JSONField(default=dict)
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    created = models.DateTimeField(auto_now_add=True)  # of a draft, when its last block was written

    objects = VersionQuerySet.as_manager()

    class Meta:
        ordering = ["name", "-number"]
        constraints = [models.UniqueConstraint(fields=["name", "number"], name="one_version_per_number")]

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"

    def get_absolute_url(self) -> str:
        return reverse("datasets:version", args=[self.pk])

    def summary(self) -> dict[str, Any]:
        facts = ("name", "kind", "records", "pairs", "held_out", "labels", "content_hash", "is_test_set")
        return {"version": self.number, **{fact: getattr(self, fact) for fact in facts}}


class Block(models.Model):
    """A run of a version's records as JSON lines. One row for hundreds of records keeps bulk work fast."""

    version = models.ForeignKey(Version, models.CASCADE, related_name="blocks", db_index=False)
    end = models.PositiveIntegerField()  # how many records the version has up to and with this block
    lines = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["version", "end"], name="one_block_per_position")]

    def __str__(self) -> str:
        return f"records up to {self.end}"


class IdCounter(models.Model):
    """The last number that `webapp.datasets.counters` gave out under a name."""

    name = models.CharField(max_length=200, unique=True)
    last = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return self.name


class SkippedRow(models.Model):
    """A row of an imported file that gave no record."""

    version = models.ForeignKey(Version, models.CASCADE, related_name="skipped")
    row = models.PositiveIntegerField()
    reason = models.TextField()

    def __str__(self) -> str:
        return f"row {self.row}: {self.reason}"


class SharedExchange(models.Model):
    """Part of a chat that its owner chose to share. Withdrawing deletes it, and all that points to it."""

    class Kind(models.TextChoices):
        LIKED = "liked"
        DISLIKED = "disliked"
        REWRITTEN = "rewritten"
        PICKED = "picked"
        ARENA = "arena"

    class Status(models.TextChoices):
        PENDING = "pending"
        APPROVED = "approved"
        REJECTED = "rejected"

    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="shared_exchanges")
    kind = models.CharField(max_length=20, choices=Kind)
    origin = models.CharField(max_length=200, unique=True)  # what it was shared from, such as "chat:7:message:31"
    status = models.CharField(max_length=20, choices=Status, default=Status.PENDING)
    comment = models.TextField(blank=True)
    reviewer = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    created = models.DateTimeField(auto_now_add=True)
    data = models.JSONField()

    class Meta:
        indexes = [models.Index(fields=["status", "kind", "id"])]

    def __str__(self) -> str:
        return f"{self.kind} exchange {self.pk}"

    @property
    def record(self) -> Record:
        """Its `meta["exchange"]` is how a withdrawal finds what was derived from it: pass that on."""
        return from_json({**self.data, "meta": {**self.data.get("meta", {}), "exchange": self.pk}})


class Judgment(models.Model):
    """One annotator's finished ranking."""

    origin = models.CharField(max_length=200, unique=True)  # such as "project:3:task:17:by:5"
    task = models.CharField(max_length=200)  # equal for judgments of the same responses
    annotator = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="judgments")
    exchange = models.ForeignKey(SharedExchange, models.CASCADE, null=True, related_name="judgments")
    # [[model, rank], ...] as sorted JSON. Few values are distinct, so a leaderboard only counts along this index.
    outcome = models.TextField()
    created = models.DateTimeField(auto_now_add=True)
    data = models.JSONField()

    class Meta:
        indexes = [models.Index(fields=["outcome"])]

    def __str__(self) -> str:
        return self.origin

    @property
    def record(self) -> Record:
        return from_json(self.data)
