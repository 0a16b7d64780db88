from django.db import models

from webapp.accounts.models import ApiKey


class Period(models.TextChoices):
    HOUR = "hour"
    DAY = "day"
    MONTH = "month"


class UsageCount(models.Model):
    """Totals for one period. Every request is counted at each resolution, so a page reads few rows after any time.

    Deployments, models and keys are named and not referenced, so that deleting one keeps its history.
    """

    DIMENSIONS = ("deployment", "revision", "rollout", "model", "key_id", "shadow")
    COUNTERS = ("requests", "errors", "fallbacks", "covered_errors", "prompt_tokens", "completion_tokens", "cost")
    HISTOGRAMS = ("latency", "first_token")

    period = models.CharField(max_length=8, choices=Period)
    start = models.DateTimeField()
    deployment = models.CharField(max_length=100, blank=True)  # empty: the caller named a model
    revision = models.PositiveIntegerField(default=0)
    rollout = models.PositiveIntegerField(default=0)  # the number of the candidate at the time, or 0
    model = models.CharField(max_length=100)
    key_id = models.BigIntegerField(default=0)  # 0: chat, the arena and shadow requests
    shadow = models.BooleanField(default=False)

    requests = models.BigIntegerField(default=0)  # that ended at this model, with an answer or an error
    errors = models.BigIntegerField(default=0)  # of `requests`, those whose caller got an error
    fallbacks = models.BigIntegerField(default=0)  # that this model passed to a fallback, where `requests` counts them
    covered_errors = models.BigIntegerField(default=0)  # of `fallbacks`, those that were not for low confidence
    prompt_tokens = models.BigIntegerField(default=0)
    completion_tokens = models.BigIntegerField(default=0)
    cost = models.FloatField(default=0)  # at the model's prices when it answered
    latency = models.JSONField(default=dict)  # see `histograms`
    first_token = models.JSONField(default=dict)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["period", "start", "key_id", "deployment", "revision", "rollout", "model", "shadow"],
                name="one_usage_count_per_period",
            )
        ]

    def __str__(self) -> str:
        return f"usage of {self.model} in the {self.period} from {self.start}"


class KeyLimit(models.Model):
    key = models.OneToOneField(ApiKey, models.CASCADE, primary_key=True, related_name="limit")
    requests_per_minute = models.PositiveIntegerField(null=True)  # replaces the default limit of the key's owner
    monthly_budget = models.FloatField(null=True)

    def __str__(self) -> str:
        return f"the limits of {self.key}"
