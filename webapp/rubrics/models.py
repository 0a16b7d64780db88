from typing import TYPE_CHECKING, Any

from django.db import models
from django.urls import reverse
from django.utils import timezone

from webapp.accounts.models import User
from webapp.catalog.models import LanguageModel
from webapp.datasets.models import Version

if TYPE_CHECKING:
    from evaluation.rubrics import schema


class Rubric(models.Model):
    name = models.CharField(max_length=100, unique=True)
    judge = models.ForeignKey(LanguageModel, models.SET_NULL, null=True, related_name="+")  # when a request names none

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("rubrics:detail", args=[self.pk])

    def get_latest_version(self) -> "RubricVersion":
        return self.versions.all()[0]


class RubricVersion(models.Model):
    """The criteria of a rubric at one time. It never changes."""

    rubric = models.ForeignKey(Rubric, models.CASCADE, related_name="versions")
    number = models.PositiveIntegerField()
    definition = models.JSONField()  # as `schema.Rubric.to_data` gives it
    note = models.CharField(max_length=200, blank=True)
    user = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    created = models.DateTimeField(default=timezone.now)

    class Meta:
        ordering = ["-number"]
        constraints = [models.UniqueConstraint(fields=["rubric", "number"], name="one_rubric_version_per_number")]

    def __str__(self) -> str:
        return f"{self.rubric.name}@{self.number}"

    def get_absolute_url(self) -> str:
        return f"{self.rubric.get_absolute_url()}?version={self.number}"

    @property
    def criteria(self) -> list[dict[str, Any]]:
        return self.definition["criteria"]

    def summarize(self) -> dict[str, Any]:
        judge_name = self.rubric.judge.name if self.rubric.judge else None
        return {"name": self.rubric.name, "version": self.number, "judge": judge_name, "criteria": self.criteria}

    def load(self) -> "schema.Rubric":
        from evaluation.rubrics.schema import validate_rubric  # Light commands do without pydantic.

        return validate_rubric(self.definition)


class AgreementReport(models.Model):
    """How one version agreed with the rankings of a dataset. It holds no text, only positions in the dataset."""

    version = models.ForeignKey(RubricVersion, models.CASCADE, related_name="reports")
    dataset = models.ForeignKey(Version, models.CASCADE, related_name="+")
    judge = models.ForeignKey(LanguageModel, models.SET_NULL, null=True, related_name="+")
    is_cross_validated = models.BooleanField(default=False)  # The version's weights were fitted to these rankings.
    summary = models.JSONField()  # the fields of `agreement.Agreement`, and `notes`
    # For each pair: the record's position, its preferred and its other response, the preferred one's lead in reward,
    # and each criterion's result for both. Disagreements come first.
    pairs = models.JSONField()
    created = models.DateTimeField(default=timezone.now)

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"Agreement of {self.version} with {self.dataset}"

    def get_absolute_url(self) -> str:
        return reverse("rubrics:report", args=[self.pk])


class CachedJudgment(models.Model):
    key = models.CharField(max_length=64, primary_key=True)  # a hash of the judge, the prompt and the options
    judge = models.ForeignKey(LanguageModel, models.CASCADE, related_name="+")
    probabilities = models.JSONField()
    created = models.DateTimeField(default=timezone.now, db_index=True)

    def __str__(self) -> str:
        return f"judgment {self.key[:12]}"
