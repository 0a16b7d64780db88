"""A deployment's history: adding a revision, giving it traffic, and rolling back. Revisions never change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.db.models import Max
from django.utils import timezone

from inference.errors import NotFound, Refused
from webapp.catalog.models import CatalogStamp, Deployment, Revision


@contextmanager
def lock_deployment(deployment: Deployment) -> Iterator[None]:
    """Open a transaction that excludes other changes to the catalog, reload `deployment`, and save it at the end."""
    with transaction.atomic():
        CatalogStamp.renew()
        try:
            deployment.refresh_from_db()
        except Deployment.DoesNotExist:
            raise NotFound(f"The deployment {deployment} has been deleted.") from None
        yield
        deployment.save()


def add_revision(deployment: Deployment, **fields: Any) -> Revision:
    """Save the next revision, which gets no traffic yet. Call it, and those below, inside `lock_deployment`."""
    last_number = deployment.revisions.aggregate(last=Max("number"))["last"] or 0
    revision = Revision(deployment=deployment, number=last_number + 1, **fields)
    revision.record_model_names()
    revision.save()
    return revision


def activate(deployment: Deployment, revision: Revision) -> None:
    """Give `revision` all traffic. A rollback returns to the revision that it replaces."""
    revision.previous, revision.activated = deployment.live, timezone.now()
    revision.save(update_fields=["previous", "activated"])
    deployment.live = revision
    if deployment.candidate == revision:
        set_candidate(deployment, None)


def set_candidate(
    deployment: Deployment, revision: Revision | None, *, traffic: float = 0, shadow: bool = False
) -> None:
    deployment.candidate, deployment.traffic, deployment.shadow = revision, traffic, shadow


def iter_history(deployment: Deployment) -> Iterator[Revision]:
    """Yield the live revision, then the one that it replaced, and so on."""
    revision = deployment.live
    while revision:
        yield revision
        revision = revision.previous


def find_previous(
    deployment: Deployment, accept: Callable[[Revision], bool] = lambda revision: True
) -> Revision | None:
    """Return the latest revision before the live one whose models can still answer."""
    earlier_revisions = (revision for revision in iter_history(deployment) if revision != deployment.live)
    return next((revision for revision in earlier_revisions if not revision.problem and accept(revision)), None)


def roll_back(deployment: Deployment, number: int | None = None) -> None:
    """End a rollout that has traffic or else return to the previous revision. With `number`, return to that one."""
    if number is None and deployment.has_rollout:
        set_candidate(deployment, None)
        return
    if number is None:
        revision = find_previous(deployment)
        if revision is None:
            raise Refused(f"{deployment} has no earlier revision whose model can still answer.")
    else:
        revision = find_revision(deployment, number)
        if not revision.activated:
            raise Refused(f"{revision} has never been live, so there is no rolling back to it.")
        if revision.problem:
            raise Refused(f"{revision} cannot answer: {revision.problem}.")
    deployment.live = revision
    if deployment.has_rollout:
        set_candidate(deployment, None)


def find_revision(deployment: Deployment, number: int) -> Revision:
    if revision := deployment.revisions.filter(number=number).first():
        return revision
    raise NotFound(f"{deployment} has no revision {number}.")
