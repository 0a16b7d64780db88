from collections.abc import Iterator
from typing import Any, TypeVar

from django.conf import settings
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.urls import reverse

from annotate.answers import SubmittedRanking
from annotate.content import get_answer_text
from inference.passages import split_passages

MAX_NAME = 100
MAX_OVERLAP = 9
MAX_GUIDELINES = 20_000

Row = TypeVar("Row", bound=models.Model)


def _build_range_validators(low: int, high: int) -> list[Any]:
    return [MinValueValidator(low), MaxValueValidator(high)]


class ProjectQuerySet(models.QuerySet["Project"]):
    def open_to(self, user: Any) -> "ProjectQuerySet":
        if user.is_admin:
            return self
        joined = Project.members.through.objects.filter(user=user).values("project")
        return self.filter(models.Q(everyone=True) | models.Q(pk__in=joined))


class Project(models.Model):
    class Kind(models.TextChoices):
        RANK = "rank"
        APPROVE = "approve"  # answers with a thumbs-up from chat
        REWRITE = "rewrite"  # answers with a thumbs-down

    name = models.CharField(max_length=MAX_NAME)
    kind = models.CharField(max_length=20, choices=Kind, default=Kind.RANK)
    guidelines = models.TextField(blank=True, max_length=MAX_GUIDELINES)
    criteria = models.JSONField(default=list)  # of annotate.criteria.Criterion
    system_prompt = models.TextField(blank=True, max_length=MAX_GUIDELINES)  # for prompts that have none
    thinking = models.BooleanField(null=True, blank=True)  # None: as each model's template has it
    everyone = models.BooleanField(default=True)  # every annotator may work on it, not only the members
    members = models.ManyToManyField(settings.AUTH_USER_MODEL, blank=True, related_name="+")
    overlap = models.PositiveSmallIntegerField(default=1, validators=_build_range_validators(1, MAX_OVERLAP))
    adaptive = models.BooleanField(default=False)
    gold_percent = models.PositiveSmallIntegerField(default=10, validators=_build_range_validators(0, 100))
    lease_minutes = models.PositiveSmallIntegerField(default=20, validators=_build_range_validators(1, 24 * 60))
    paused = models.BooleanField(default=False)
    archived = models.BooleanField(default=False)
    versions = models.ManyToManyField("datasets.Version", related_name="+")  # frozen from its answers
    earlier = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")  # the round before this one
    round_of = models.ForeignKey("catalog.LanguageModel", models.SET_NULL, null=True, related_name="+")
    created = models.DateTimeField(auto_now_add=True)
    # These two change only inside `annotate.ledger.lock_project`.
    tally = models.JSONField(default=dict)  # running totals, so that no page counts rows: see annotate.tally
    tickets = models.JSONField(default=dict)  # the last ticket of each lane, and how far each person is along it

    objects = ProjectQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["kind"], condition=~models.Q(kind="rank"), name="one_queue_per_thumb"),
            models.UniqueConstraint(fields=["name"], condition=models.Q(kind="rank"), name="one_project_per_name"),
        ]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("annotate:project", args=[self.pk])


class Source(models.Model):
    """One batch of tasks that was added to a project, with the settings that its responses are sampled with."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="sources")
    label = models.CharField(max_length=300)
    samplers = models.JSONField(default=list)  # [{"model": name, "temperature": 0.8, "count": 2}, ...]
    max_tokens = models.PositiveIntegerField(default=256)
    added = models.PositiveIntegerField(default=0)  # tasks
    job = models.ForeignKey("jobs.Job", models.SET_NULL, null=True, related_name="+")
    created = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.label


class Task(models.Model):
    class State(models.TextChoices):
        SAMPLING = "sampling", "Waiting for responses"
        OPEN = "open"
        RETURNED = "returned", "Open again"  # after a skip, an expired lease or a disagreement; these go first
        IN_PROGRESS = "held", "In progress"  # every free slot is leased
        DONE = "done"
        REVIEW = "review", "Needs review"
        SETTLED = "settled"
        GOLD = "gold"
        DROPPED = "dropped"

    project = models.ForeignKey(Project, models.CASCADE, related_name="tasks", db_index=False)
    state = models.CharField(max_length=10, choices=State)
    ticket = models.BigIntegerField()  # its place in the lane that it last joined
    digest = models.BigIntegerField()  # of what was added, so that adding it again changes nothing
    source = models.ForeignKey(Source, models.DO_NOTHING, null=True, db_index=False, db_constraint=False)
    exchange = models.ForeignKey("datasets.SharedExchange", models.CASCADE, null=True, db_index=False, related_name="+")
    note = models.TextField(blank=True)  # why it was dropped
    verdict = models.JSONField(null=True)  # the SubmittedRanking of a settled or gold task, which a drop keeps
    settled_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, db_index=False, related_name="+"
    )
    settled_at = models.DateTimeField(null=True)
    content = models.JSONField()  # annotate.content.Content; last, so that SQLite reads the other columns without it
    dropped_from = models.CharField(max_length=10, null=True)  # noqa: DJ001 (null needs no rewrite of a large table)

    class Meta:
        indexes = [
            models.Index(fields=["project", "id"], name="task_order"),
            models.Index(fields=["project", "state", "ticket"], name="task_lanes"),
            models.Index(fields=["exchange"], condition=models.Q(exchange__isnull=False), name="task_exchanges"),
        ]
        constraints = [models.UniqueConstraint(fields=["project", "digest"], name="one_task_per_digest")]

    def __str__(self) -> str:
        return f"task {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("annotate:task", args=[self.project_id, self.pk])

    @property
    def question(self) -> str:
        """The text of the last user turn, which tool calls and their results may follow."""
        content = next((turn["content"] for turn in reversed(self.content["context"]) if turn["role"] == "user"), "")
        return split_passages(content)[1]

    @property
    def texts(self) -> list[str]:
        return [get_answer_text(response) for response in self.content["responses"]]

    @property
    def size(self) -> int:
        return len(self.content["responses"])


class Assignment(models.Model):
    """One person's slot on one task: first a lease, then their answer."""

    class Status(models.TextChoices):
        LEASED = "leased"
        EXPIRED = "expired"
        SKIPPED = "skipped"
        ANSWERED = "answered"
        LATE = "late"  # answered after the slot went to somebody else: kept and exported, but it has no vote

    project = models.ForeignKey(Project, models.CASCADE, related_name="assignments", db_index=False)
    task = models.ForeignKey(Task, models.CASCADE, related_name="assignments", db_index=False)
    annotator = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+", db_index=False)
    status = models.CharField(max_length=10, choices=Status, default=Status.LEASED)
    order = models.JSONField()  # the index of the response at each place on the screen
    expires = models.DateTimeField()
    finished = models.DateTimeField(null=True)
    seconds = models.FloatField(default=0)  # that the task was in view
    answer = models.JSONField(null=True)
    earlier = models.JSONField(default=list)  # the answers that were amended, each with "until"
    draft = models.TextField(blank=True)  # the page's own JSON, which only the page reads

    class Meta:
        indexes = [
            models.Index(fields=["project", "status"], name="assignment_leases"),
            models.Index(fields=["annotator", "project", "finished"], name="assignment_history"),
        ]
        constraints = [models.UniqueConstraint(fields=["task", "annotator"], name="one_slot_per_person")]

    def __str__(self) -> str:
        return f"assignment {self.pk}"

    @property
    def revision(self) -> int:
        """How many different answers have been submitted."""
        return len(self.earlier) + (self.answer is not None)


class JudgeAnswer(models.Model):
    """What a judge model said about a task, kept so that its job can resume."""

    job = models.ForeignKey("jobs.Job", models.CASCADE, related_name="+", db_index=False)
    task = models.ForeignKey(Task, models.CASCADE, related_name="+")
    answer = models.JSONField(null=True)  # its ranks, preferred pairs and criteria; None if it could not judge

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "task"], name="one_judge_answer_per_task")]

    def __str__(self) -> str:
        return f"the judge's answer to task {self.task_id}"


def get_voting_answers(assignments: list[Assignment]) -> dict[Assignment, SubmittedRanking]:
    """The answers that have a vote."""
    return {
        a: SubmittedRanking.load(a.answer) for a in assignments if a.answer and a.status == Assignment.Status.ANSWERED
    }


def in_batches(rows: models.QuerySet[Row], size: int = 500) -> Iterator[list[Row]]:
    """In the order in which they were added. No cursor stays open, so the caller may write between batches."""
    last = 0
    while page := list(rows.filter(pk__gt=last).order_by("pk")[:size]):
        last = page[-1].pk
        yield page
