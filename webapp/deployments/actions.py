"""Creating, changing, rolling back and deleting deployments, for pages, the command and the API alike."""

from contextlib import suppress
from dataclasses import dataclass

from django.db import IntegrityError, transaction

from inference.errors import Refused
from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog import revisions
from webapp.catalog.models import DEFAULT_DEPLOYMENT, Deployment, LanguageModel, Revision
from webapp.deployments import gate, revision_settings
from webapp.deployments.options import DeploymentChanges, GateOptions
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job

DEPLOYMENT_SETTINGS = ("test_set", "rubric", "judge", "margin", "published")


@dataclass(frozen=True)
class ChangeResult:
    deployment: Deployment
    job: Job | None = None  # if the revision must be calibrated or tested first, the job that then gives it traffic


def create_deployment(name: str, changes: DeploymentChanges, user: User | None = None) -> ChangeResult:
    if not changes.model:
        raise Refused("A deployment needs --model.")
    try:
        with transaction.atomic():
            catalog.check_name(name)
            return update_deployment(Deployment.objects.create(name=name), changes, user)
    except IntegrityError:
        raise Refused(f"There is already a deployment called {name}.") from None


def update_deployment(deployment: Deployment, changes: DeploymentChanges, user: User | None = None) -> ChangeResult:
    """Apply `changes`, all or none. A changed revision gets all traffic unless `traffic` or `shadow` says otherwise."""
    with revisions.lock_deployment(deployment):
        for name in DEPLOYMENT_SETTINGS:
            if (value := getattr(changes, name)) is not None:
                setattr(deployment, name, value)
        if changes.test_set or changes.rubric or changes.judge:
            gate.check_settings(deployment)
        revision = _choose_revision(deployment, changes, user)
        if revision is None:
            return ChangeResult(deployment)
        traffic, shadow = _choose_traffic(deployment, revision, changes)
        if not gate.is_required(revision, force=changes.force, traffic=traffic):
            gate.release_revision(deployment, revision, traffic=traffic, shadow=shadow, force=changes.force)
            return ChangeResult(deployment)
        gate.check_revision(revision, force=changes.force)
        _cancel_pending_gates(deployment)
        options = GateOptions(
            revision_id=revision.pk, live_id=deployment.live_id, traffic=traffic, shadow=shadow, force=changes.force
        )
        revision.job = jobs.submit("deployment-gate", f"Test {revision}", options, user=user)
        revision.save(update_fields=["job"])
        return ChangeResult(deployment, revision.job)


def _choose_revision(deployment: Deployment, changes: DeploymentChanges, user: User | None) -> Revision | None:
    """Return the revision that is to get traffic, a new one if `changes` alters a setting, or else None."""
    is_gradual = changes.traffic is not None or changes.shadow is not None
    if changes.revision:
        base: Revision | None = revisions.find_revision(deployment, changes.revision)
    else:
        base = (deployment.candidate if is_gradual else None) or deployment.live or deployment.revisions.last()
    fields = revision_settings.apply_changes(deployment, base, changes)
    if base and fields == revision_settings.copy_fields(base):
        if base == deployment.live:
            if changes.shadow or changes.traffic not in (None, 0, 1):
                raise Refused(f"{deployment} has no candidate. Make one by changing --model or another setting.")
            return None
        if not base.activated:  # One that has been live returns as a copy, so that the history has no cycle.
            return base
    revision = revisions.add_revision(deployment, **fields, author=user, note=changes.note)
    if base:
        gate.inherit_result(revision, base)
    return revision


def _choose_traffic(deployment: Deployment, revision: Revision, changes: DeploymentChanges) -> tuple[float, bool]:
    if changes.traffic is None and changes.shadow is None:
        return 1, False
    if deployment.live is None and changes.traffic != 1:
        raise Refused("The first revision gets all traffic, so it takes neither --traffic nor --shadow.")
    current_traffic = deployment.traffic if revision == deployment.candidate else 0
    return current_traffic if changes.traffic is None else changes.traffic, bool(changes.shadow)


def add_model_revision(deployment: Deployment, model: LanguageModel, job: Job) -> Revision:
    """Add a revision that is the live one with `model`, which `job` is about to test. It gets no traffic."""
    with revisions.lock_deployment(deployment):
        fields = revision_settings.apply_changes(deployment, deployment.live, DeploymentChanges(model=model.name))
        return revisions.add_revision(deployment, **fields, author=job.user, note="Refresh", job=job)


def roll_back(deployment: Deployment, number: int | None = None) -> None:
    """It never waits for a test. A revision that is being tested gets no traffic afterwards."""
    with revisions.lock_deployment(deployment):
        revisions.roll_back(deployment, number)
        _cancel_pending_gates(deployment)


def discard_candidate(deployment: Deployment) -> None:
    with revisions.lock_deployment(deployment):
        revisions.set_candidate(deployment, None)
        _cancel_pending_gates(deployment)


def delete_deployment(deployment: Deployment) -> None:
    """Its models, usage counts and stored completions stay."""
    if deployment.name == DEFAULT_DEPLOYMENT:
        raise Refused("New chats start with this deployment. Make another model the default instead of deleting it.")
    with transaction.atomic():
        _cancel_pending_gates(deployment)
        deployment.delete()


def _cancel_pending_gates(deployment: Deployment) -> None:
    pending = deployment.revisions.filter(job__kind="deployment-gate", job__status__in=Job.ACTIVE)
    for job in Job.objects.filter(pk__in=pending.values("job")):
        with suppress(Refused):  # It has just ended, and a rollback must not fail for that.
            jobs.cancel(job)
