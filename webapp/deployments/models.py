from django.db import models
from django.utils import timezone

from webapp.api.models import StoredCompletion
from webapp.catalog.models import Deployment, Revision
from webapp.jobs.models import Job


class ReplyScore(models.Model):
    """Whether a revision's reply to a stored request passes the deployment's rubric."""

    completion = models.ForeignKey(StoredCompletion, models.CASCADE, related_name="reply_scores")
    revision = models.ForeignKey(Revision, models.CASCADE, related_name="+")
    rubric = models.CharField(max_length=120)  # with its version
    passed = models.BooleanField(null=True)  # None: a judgment is missing, or no criterion applies

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["completion", "revision", "rubric"], name="one_score_per_reply_and_rubric")
        ]

    def __str__(self) -> str:
        return f"the score of {self.completion}"


class RefreshRecipe(models.Model):
    deployment = models.OneToOneField(Deployment, models.CASCADE, primary_key=True, related_name="recipe")
    base_model = models.CharField(max_length=100, blank=True)  # empty: the one that the deployed model came from
    schedule = models.CharField(max_length=100, blank=True)  # a cron expression, in TIME_ZONE
    next_run = models.DateTimeField(null=True)
    webhook = models.CharField(max_length=1000, blank=True)

    def __str__(self) -> str:
        return f"the refresh recipe of {self.deployment}"


class RefreshRun(models.Model):
    class Outcome(models.TextChoices):
        OFFERED = "offered"
        REFUSED = "refused"
        UNCHANGED = "unchanged"
        FAILED = "failed"

    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="refresh_runs")
    job = models.OneToOneField(Job, models.CASCADE, related_name="+")  # the first of a chain
    created = models.DateTimeField(default=timezone.now)
    outcome = models.CharField(max_length=16, choices=Outcome, blank=True)  # empty while it runs
    message = models.TextField(blank=True)
    dismissed = models.BooleanField(default=False)  # from the overview

    class Meta:
        ordering = ["-pk"]
        constraints = [
            models.UniqueConstraint(fields=["deployment"], condition=models.Q(outcome=""), name="one_refresh_at_a_time")
        ]

    def __str__(self) -> str:
        return f"the refresh of {self.deployment}"

    def list_jobs(self) -> list[Job]:
        """Return the chain so far: collecting, training and testing."""
        chain = [self.job]
        while follower := chain[-1].followers.order_by("pk").first():
            chain.append(follower)
        return chain
