"""The overview's steps from a team's rules to a deployed model. Each returns "" until its step is done."""

from webapp.datasets.models import Version
from webapp.http.pages import format_count
from webapp.jobs.models import Job
from webapp.rubrics.models import Rubric


def describe_rubrics() -> str:
    return format_count(Rubric.objects.count(), "rubric")


def describe_test_sets() -> str:
    return format_count(Version.objects.published().test_sets().values("name").distinct().count(), "test set")


def describe_improved_models() -> str:
    jobs = Job.objects.filter(kind="train", made__isnull=False, result__has_key="rubric")
    return format_count(jobs.count(), "model")
