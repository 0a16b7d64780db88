"""The overview's steps from a hosted model to the team's own. Each returns "" until its step is done."""

from webapp.api.models import StoredCompletion
from webapp.catalog.models import DEFAULT_DEPLOYMENT, Deployment, LanguageModel, Revision
from webapp.http.pages import format_count

MAX_COUNTED = 1000


def describe_deployments() -> str:
    return format_count(Deployment.objects.exclude(name=DEFAULT_DEPLOYMENT).count(), "deployment")


def describe_traffic() -> str:
    count = StoredCompletion.objects.exclude(revision=None)[:MAX_COUNTED].count()
    return f"{MAX_COUNTED:,} requests or more" if count == MAX_COUNTED else format_count(count, "request")


def describe_gates() -> str:
    return format_count(Deployment.objects.exclude(test_set="").values("test_set").distinct().count(), "test set")


def describe_tuned_revisions() -> str:
    revisions = Revision.objects.exclude(deployment__name=DEFAULT_DEPLOYMENT)
    return format_count(
        LanguageModel.objects.filter(pk__in=revisions.values("model")).exclude(method="").count(), "model"
    )


def describe_rollouts() -> str:
    deployments = Deployment.objects.exclude(name=DEFAULT_DEPLOYMENT).filter(live__model__method__gt="")
    return f"{count:,} live" if (count := deployments.count()) else ""
