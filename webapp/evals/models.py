import json
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from django.db import models, transaction
from django.db.models.signals import post_delete
from django.dispatch import receiver
from django.urls import reverse

from training.records import DEFAULT_HELD_OUT
from webapp.catalog.models import LanguageModel
from webapp.datasets.models import Version
from webapp.http import pages
from webapp.jobs.models import Job
from webapp.storage import files

if TYPE_CHECKING:  # Every command imports this module, and few need these.
    from evaluation.tasks import BenchmarkTask
    from evaluation.verdict import Metric, Verdict

WHOLE = 1.0  # the value of `held_out` that selects every record


class EvaluationQuerySet(models.QuerySet["Evaluation"]):
    def current(self) -> "EvaluationQuerySet":
        """Each model's newest result on each benchmark."""
        return self.filter(is_current=True)


class Evaluation(models.Model):
    """One model on one task."""

    model = models.ForeignKey(LanguageModel, models.CASCADE, related_name="evaluations")
    job = models.ForeignKey(Job, models.PROTECT, related_name="evaluations")
    settings = models.JSONField()  # the fields of evaluation.tasks.BenchmarkSettings
    deployment = models.CharField(max_length=120, blank=True)  # NAME@NUMBER, if the model answered as that revision
    serving = models.JSONField(default=dict)  # the "system_prompt" and "sampling" defaults that it answered with
    rubric = models.CharField(max_length=120, blank=True)  # NAME@NUMBER, or a built-in rubric's name
    judge = models.CharField(max_length=100, blank=True)
    rival = models.CharField(max_length=100, blank=True)

    # The items come from stored files, from a dataset's held-out split, or else from the task's own source.
    stored = models.CharField(max_length=300, blank=True, db_index=True)
    version = models.ForeignKey(Version, models.PROTECT, null=True, related_name="+")
    held_out = models.FloatField(default=DEFAULT_HELD_OUT)
    selection = models.JSONField(null=True)  # of Improve's held-out prompts: {"versions": ids, "split_points": [...]}
    data_name = models.CharField(max_length=200)
    data_hash = models.CharField(max_length=64, blank=True)

    finished = models.DateTimeField(null=True)
    error = models.TextField(blank=True)
    benchmark = models.CharField(max_length=16, blank=True)  # equal for runs with the same items and settings
    is_current = models.BooleanField(default=False)
    summary = models.JSONField(default=dict)

    baseline = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    has_chosen_baseline = models.BooleanField(default=False)  # otherwise `baseline` follows the parent's newest run
    margin = models.FloatField(default=0)
    change = models.JSONField(default=dict)  # the verdict against `baseline`
    regressed = models.BooleanField(default=False)
    # The same model's run before its system prompt or sampling defaults changed, and the verdict against that.
    previous = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    previous_change = models.JSONField(default=dict)

    objects = EvaluationQuerySet.as_manager()

    class Meta:
        verbose_name = "benchmark result"
        ordering = ["-pk"]
        indexes = [models.Index(fields=["is_current", "benchmark"])]

    def __str__(self) -> str:
        return f"{self.label} of {self.target_name}"

    def get_absolute_url(self) -> str:
        return reverse("evals:run", args=[self.pk])

    @property
    def task(self) -> "BenchmarkTask":
        from evaluation.tasks import find_task

        return find_task(self.settings["task"])

    @property
    def label(self) -> str:
        return self.task.label

    @property
    def target_name(self) -> str:
        return self.deployment or self.model.name

    @property
    def metric(self) -> "Metric":
        from evaluation.verdict import Metric

        summary = self.summary
        is_loss = not (summary["bounded"] or summary["higher_is_better"])
        return Metric(summary["metric"], summary["bounded"], summary["higher_is_better"], is_loss, "item")

    @property
    def verdict(self) -> "Verdict | None":
        """The verdict against the baseline. Releases up to 0.2.0 stored it without its metric."""
        return _load_verdict({"metric": asdict(self.metric)} | self.change) if self.change else None

    @property
    def previous_verdict(self) -> "Verdict | None":
        return _load_verdict(self.previous_change) if self.previous_change else None

    @property
    def is_stale(self) -> bool:
        """Whether the model's system prompt or sampling defaults have changed since. A revision's never do."""
        return bool(self.finished) and not self.deployment and self.differs_in_serving(self.model.serving_settings)

    def differs_in_serving(self, serving: dict[str, Any]) -> bool:
        """Return whether `serving` differs from the recorded settings in one that this run's answers depend on."""
        is_used = {
            "system_prompt": self.settings["chat_template"] or self.task.is_served,
            "sampling": self.task.is_served,
        }
        return any(is_used[name] and self.serving[name] != serving[name] for name in self.serving.keys() & is_used)

    @property
    def is_outdated(self) -> bool:
        """Whether its task is asked or marked differently now."""
        return bool(self.finished) and self.summary.get("revision", 0) < self.task.revision

    @property
    def conditions(self) -> str:
        """What sets it apart from other runs of its task."""
        from evaluation.tasks import BenchmarkSettings

        settings, shots = self.settings, self.summary.get("shots", self.settings["shots"])
        parts = [
            f"as {self.deployment}" if self.deployment else "",
            self.data_name if self.stored or self.version_id else "",
            pages.format_count(self.summary.get("count", 0), "item"),
            f"{self.summary['unanswered']:,} more not scored" if self.summary.get("unanswered") else "",
            f"rubric {self.rubric}" if self.rubric else "",
            f"temperature {settings['temperature']:g}" if "temperature" in settings else "",
            f"{shots}-shot" if shots else "",
            "chat template" if settings["chat_template"] and not self.task.is_served else "",
            {True: "thinking", False: "no thinking", None: ""}[settings.get("thinking")],
            "choices only" if settings["choices_only"] else "",
            f"{settings['samples']} samples" if settings["samples"] > 1 else "",
            f"up to {settings['max_tokens']:,} tokens" if settings["max_tokens"] else "",
            f"seed {settings['seed']}" if settings["seed"] != BenchmarkSettings.seed else "",
            "scored by an earlier version" if self.is_outdated else "",
            f"against {self.rival}" if self.rival else "",
            f"model-labelled by {self.judge}" if self.judge else "",
        ]
        return ", ".join(filter(None, parts))


class Item(models.Model):
    evaluation = models.ForeignKey(Evaluation, models.CASCADE, related_name="items", db_index=False)
    position = models.PositiveIntegerField()
    key = models.CharField(max_length=24)
    score = models.FloatField()
    weight = models.FloatField()  # 0: the prompt was refused, so the item is in no score
    contaminated = models.BooleanField()
    degenerate = models.BooleanField(null=True)  # None: the task generates no free text, or it was not checked
    # JSON as text: a model may write a NUL, and a log-likelihood may be infinite. No JSON column takes both.
    data = models.TextField()

    class Meta:
        ordering = ["position"]
        constraints = [models.UniqueConstraint(fields=["evaluation", "position"], name="one_item_per_position")]

    def __str__(self) -> str:
        return f"item {self.position + 1}"

    @property
    def content(self) -> dict[str, Any]:
        return {"position": self.position} | json.loads(self.data)


@receiver(post_delete, sender=Evaluation)
def _delete_unused_files(instance: Evaluation, **kwargs: Any) -> None:
    if instance.stored and not Evaluation.objects.filter(stored=instance.stored).exists():
        transaction.on_commit(partial(files.delete, instance.stored))


def _load_verdict(value: dict[str, Any]) -> "Verdict":
    from evaluation.verdict import Verdict

    return Verdict.from_json(value)
