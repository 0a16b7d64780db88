import hashlib
from typing import Any

from django.conf import settings
from django.db import models
from django.urls import reverse

from inference.passages import Passage as PromptPassage
from webapp.catalog.models import LanguageModel
from webapp.documents.limits import MAX_HEADING_CHARACTERS, MAX_PATH_LENGTH
from webapp.jobs.models import Job

MAX_NAME_LENGTH = 100


class Collection(models.Model):
    name = models.CharField(max_length=MAX_NAME_LENGTH, unique=True)
    version = models.PositiveIntegerField(default=0)  # the number of the latest version; 0 until an import finishes
    encoder = models.ForeignKey(LanguageModel, models.PROTECT, null=True, related_name="+")
    job = models.ForeignKey(Job, models.SET_NULL, null=True, related_name="+")  # the only import that may write
    document_count = models.PositiveIntegerField(default=0)
    passage_count = models.PositiveIntegerField(default=0)
    updated = models.DateTimeField(auto_now=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("documents:collection", args=[self.pk])

    def summarize(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "version": self.version,
            "documents": self.document_count,
            "passages": self.passage_count,
            "encoder": self.encoder.name if self.encoder else None,
        }


class CollectionVersion(models.Model):
    """What one import changed. Each list holds paths."""

    collection = models.ForeignKey(Collection, models.CASCADE, related_name="versions", db_index=False)
    number = models.PositiveIntegerField()
    added = models.JSONField(default=list)
    changed = models.JSONField(default=list)
    removed = models.JSONField(default=list)
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    created = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["-number"]
        constraints = [models.UniqueConstraint(fields=["collection", "number"], name="one_collection_version")]

    def __str__(self) -> str:
        return f"{self.collection}@{self.number}"


class Document(models.Model):
    """One file's passages. An import writes it as pending, and publishing the version makes it current."""

    class Status(models.TextChoices):
        PENDING = "pending"
        CURRENT = "current"
        REPLACED = "replaced"  # about to be deleted

    collection = models.ForeignKey(Collection, models.CASCADE, related_name="documents", db_index=False)
    status = models.CharField(max_length=10, choices=Status, default=Status.PENDING)
    path = models.CharField(max_length=MAX_PATH_LENGTH)
    digest = models.CharField(max_length=64)  # SHA-256 of the file
    encoder_id = models.BigIntegerField(null=True)  # the catalog model that embedded its passages
    passage_count = models.PositiveIntegerField()
    created = models.DateTimeField(auto_now_add=True)

    class Meta:
        indexes = [models.Index(fields=["collection", "status", "path"], name="document_by_path")]

    def __str__(self) -> str:
        return self.path

    def get_absolute_url(self) -> str:
        """The address names the path, so that it still opens after the file is imported again."""
        return reverse("documents:document", args=[self.collection_id], query={"path": self.path})


class Passage(models.Model):
    """A migration that rebuilds this table must call `fulltext.uninstall` before and `fulltext.install` after."""

    collection = models.ForeignKey(Collection, models.DO_NOTHING, related_name="+")
    document = models.ForeignKey(Document, models.CASCADE, related_name="passages")
    heading = models.CharField(max_length=MAX_HEADING_CHARACTERS, blank=True)
    text = models.TextField()
    terms = models.TextField()  # what the full-text index reads: normalized words, separated by spaces
    embedding = models.BinaryField(null=True)  # a float16 vector of unit length

    def __str__(self) -> str:
        return format_source(self.document.path, self.heading)

    @property
    def anchor(self) -> str:
        """An id that depends only on the text, so that a link survives edits elsewhere in the file."""
        return "p" + hashlib.sha256(self.text.encode()).hexdigest()[:10]

    def to_prompt_passage(self) -> PromptPassage:
        url = f"{self.document.get_absolute_url()}&passage={self.anchor}#{self.anchor}"
        return PromptPassage(self.text, str(self), url)


def format_source(path: str, heading: str) -> str:
    return f"{path} > {heading}" if heading else path
