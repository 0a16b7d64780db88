"""Deployments as JSON values, for the command and the API."""

from dataclasses import asdict
from typing import Any

from webapp.catalog.models import Deployment, Revision
from webapp.deployments import diffs
from webapp.deployments.models import RefreshRecipe

MAX_REVISIONS = 100


def list_summaries() -> list[dict[str, Any]]:
    return [summarize_deployment(deployment) for deployment in Deployment.objects.select_related("live", "candidate")]


def summarize_deployment(deployment: Deployment) -> dict[str, Any]:
    live, candidate = deployment.live, deployment.candidate
    settings = ("traffic", "shadow", "test_set", "rubric", "judge", "margin", "published")
    return {
        "name": deployment.name,
        "revision": live and live.number,
        "model": live and live.model_name,
        "fallback": (live and live.fallback_name) or None,
        "candidate": candidate and candidate.number,
        "candidate_model": candidate and candidate.model_name,
        **{name: getattr(deployment, name) for name in settings},
    }


def describe_deployment(deployment: Deployment) -> dict[str, Any]:
    """Return the summary with the newest revisions, the comparison of the arms, and the state of refresh."""
    from webapp.deployments.comparison import compare_arms

    newest = deployment.revisions.select_related("author", "collection").order_by("-number")[:MAX_REVISIONS]
    return summarize_deployment(deployment) | {
        "revisions": [_describe_revision(revision) for revision in reversed(newest)],
        "arms": [asdict(arm) for arm in compare_arms(deployment)],
        "refresh": _describe_refresh(deployment),
    }


def _describe_revision(revision: Revision) -> dict[str, Any]:
    return {
        "number": revision.number,
        **diffs.describe_settings(revision),
        "author": revision.author and revision.author.username,
        "note": revision.note,
        "created": revision.created,
        "gate": revision.gate or None,
        "calibration": {name: value for name, value in revision.calibration.items() if name != "points"} or None,
    }


def _describe_refresh(deployment: Deployment) -> dict[str, Any]:
    recipe = RefreshRecipe.objects.filter(deployment=deployment).first() or RefreshRecipe()
    last_run = deployment.refresh_runs.values("job", "created", "outcome", "message").first()
    return {
        "base_model": recipe.base_model,
        "schedule": recipe.schedule,
        "next_run": recipe.next_run,
        "has_webhook": bool(recipe.webhook),
        "last_run": last_run,
    }
