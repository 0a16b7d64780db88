"""The stored replies of a rollout's arms: scoring them by the rubric, and finding those on which the arms disagree."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orjson
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from inference.errors import NotFound, Refused
from training.records import Record, Response
from webapp.accounts.models import User
from webapp.api import records as stored_records
from webapp.api.models import StoredCompletion
from webapp.catalog.models import CatalogStamp, Deployment, Revision
from webapp.datasets import versions
from webapp.datasets.models import Labels, Version
from webapp.deployments import lookup
from webapp.deployments.models import ReplyScore
from webapp.deployments.options import ScoringOptions
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.rubrics.lookup import resolve_rubric

MAX_SCORED_REPLIES = 2000  # of each arm, which bounds what a judge costs
MAX_DISAGREEMENTS = 500  # in one project
BATCH_SIZE = 50


def select_rollout_completions(deployment: Deployment) -> QuerySet[StoredCompletion]:
    if deployment.candidate is None:
        return StoredCompletion.objects.none()
    arms = [deployment.live_id, deployment.candidate_id]
    return StoredCompletion.objects.filter(revision__in=arms, created__gte=deployment.candidate.created)


def get_rubric_reference(deployment: Deployment) -> str:
    """Return the deployment's rubric with its version, or "" if it has none or that has been deleted."""
    try:
        return resolve_rubric(deployment.rubric).reference if deployment.rubric else ""
    except NotFound:
        return ""


def submit_scoring(deployment: Deployment, user: User | None = None) -> Job | None:
    """Queue a job that scores the replies not yet scored. Return None if there are none, or if one is at it."""
    rubric = get_rubric_reference(deployment)
    if not (rubric and any(_select_unscored(deployment, arm, rubric).exists() for arm in _list_arms(deployment))):
        return None
    with transaction.atomic():
        CatalogStamp.renew()  # which lines up the web processes
        if _select_scoring_jobs(deployment).filter(status__in=Job.ACTIVE).exists():
            return None
        options = ScoringOptions(deployment_id=deployment.pk, rubric=rubric, judge=deployment.judge)
        return jobs.submit("deployment-score", f"Score the replies of {deployment}", options, user=user)


def has_scoring_failed(deployment: Deployment) -> bool:
    """Whether scoring waits for an admin to ask again, so that a broken judge does not fill the list of jobs."""
    last_job = _select_scoring_jobs(deployment).order_by("pk").last()
    return last_job is not None and last_job.status in (Job.Status.FAILED, Job.Status.CANCELLED)


def score_replies(run: Run) -> dict[str, Any]:
    from webapp.rubrics.scoring import build_scorer

    options = run.get_options(ScoringOptions)
    deployment = lookup.find_by_id(options.deployment_id)
    scorer = build_scorer(options.rubric, options.judge or None, owner=f"job:{run.job.pk}")
    scored_count = 0
    for arm in _list_arms(deployment):
        while batch := list(_select_unscored(deployment, arm, options.rubric)[:BATCH_SIZE]):
            run.report_progress(0, 0, f"Scoring: {scored_count:,} replies so far")
            cases = [(stored_records.to_prompt(stored), _get_reply(stored, arm).message) for stored in batch]
            rows = [
                ReplyScore(completion=stored, revision=arm, rubric=options.rubric, passed=score.passed)
                for stored, score in zip(batch, scorer.score(cases), strict=True)
            ]
            with run.open_fenced_transaction():
                remaining = StoredCompletion.objects.only("pk").in_bulk([stored.pk for stored in batch])
                ReplyScore.objects.bulk_create(row for row in rows if row.completion_id in remaining)
            scored_count += len(batch)
    return {"scored": scored_count}


def select_disagreements(deployment: Deployment) -> QuerySet[StoredCompletion]:
    """Select the shadowed requests whose two replies differ, unless the rubric passes both or fails both."""
    scores = ReplyScore.objects.filter(completion=OuterRef("pk"), rubric=get_rubric_reference(deployment))
    live_scores, candidate_scores = (scores.filter(revision=pk) for pk in (deployment.live_id, deployment.candidate_id))
    disagreements = select_rollout_completions(deployment).filter(
        shadow_revision=deployment.candidate_id, shadow_agrees=False
    )
    for passed in True, False:
        both = Exists(live_scores.filter(passed=passed)) & Exists(candidate_scores.filter(passed=passed))
        disagreements = disagreements.exclude(both)
    return disagreements.order_by("-pk")


def list_reply_pair(stored: StoredCompletion) -> list[Response]:
    """Return the reply that the caller got and the shadow reply."""
    return [stored_records.list_responses(stored)[0], Response(**orjson.loads(stored.shadow_json))]


def freeze_disagreements(deployment: Deployment, user: User | None = None) -> Version:
    """Make a dataset of the latest disagreements, each with both replies and no preference between them."""
    disagreements = select_disagreements(deployment)
    if not disagreements.exists():
        raise Refused(f"The arms of {deployment} have not disagreed on any stored request.")

    def iter_records() -> Iterator[Record]:
        for stored in disagreements.prefetch_related("tags")[:MAX_DISAGREEMENTS]:
            yield replace(stored_records.to_prompt(stored), responses=list_reply_pair(stored))

    source = f"Stored requests on which {deployment.live} and {deployment.candidate} disagree"
    name = deployment.make_dataset_name("disagreements")
    return versions.freeze(name, iter_records(), sources=[source], labels=Labels.MODEL, user=user)


def _list_arms(deployment: Deployment) -> list[Revision]:
    return [deployment.live, deployment.candidate] if deployment.live and deployment.candidate else []


def _select_scoring_jobs(deployment: Deployment) -> QuerySet[Job]:
    return Job.objects.filter(kind="deployment-score", params__deployment_id=deployment.pk)


def _select_unscored(deployment: Deployment, arm: Revision, rubric: str) -> QuerySet[StoredCompletion]:
    completions = select_rollout_completions(deployment)
    scores = ReplyScore.objects.filter(revision=arm, rubric=rubric)
    if scores.filter(completion__in=completions).count() >= MAX_SCORED_REPLIES:
        return completions.none()
    unscored = completions.filter(Q(revision=arm) | Q(shadow_revision=arm)).exclude(pk__in=scores.values("completion"))
    return unscored.prefetch_related("tags").order_by("pk")


def _get_reply(stored: StoredCompletion, arm: Revision) -> Response:
    return stored_records.list_responses(stored)[0] if stored.revision_id == arm.pk else list_reply_pair(stored)[1]
