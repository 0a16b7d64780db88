"""Periodic work. Each sweep looks for something to do first, so that an idle web process imports no job's code."""

from django.utils import timezone

from webapp.catalog.models import Deployment
from webapp.deployments.models import RefreshRecipe, RefreshRun


def advance_refreshes() -> None:
    if (
        RefreshRun.objects.filter(outcome="").exists()
        or RefreshRecipe.objects.filter(next_run__lte=timezone.now()).exists()
    ):
        from webapp.deployments import refresh

        refresh.report_ended_runs()
        refresh.start_due_runs()


def score_rollouts() -> None:
    for deployment in Deployment.objects.exclude(candidate=None).exclude(rubric=""):
        from webapp.deployments import replies

        if not replies.has_scoring_failed(deployment):
            replies.submit_scoring(deployment)
