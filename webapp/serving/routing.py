"""Resolving a name to the model or revision that answers a request."""

import hashlib
import re
from dataclasses import dataclass, replace

from inference.errors import Unavailable, Unsupported
from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog import revisions
from webapp.catalog.models import DEFAULT_DEPLOYMENT, Deployment, LanguageModel
from webapp.jobs.run import Run
from webapp.serving.targets import Target

_REVISION_REFERENCE = re.compile(r"(.+)@([0-9]{1,9})")
_RELATED = [f"{arm}__{field}" for arm in ("live", "candidate") for field in ("model", "fallback", "deployment")]


@dataclass(frozen=True)
class Route:
    """All that is needed to serve a name, so that it can be cached."""

    live: Target
    candidate: Target | None = None
    traffic: float = 0  # the candidate's share

    def choose_target(self, routing_key: str) -> Target:
        """Return the arm of `routing_key`. A key that has the candidate keeps it as the share grows."""
        if not (self.candidate and routing_key):
            return self.live
        digest = hashlib.sha256(f"{self.candidate.reference} {routing_key}".encode(errors="replace")).digest()
        return self.candidate if int.from_bytes(digest[:6]) / 2**48 < self.traffic else self.live


def resolve(name: str, user: User | None = None, *, routing_key: str = "") -> Target:
    """Return what answers `name` for `user`. `routing_key` chooses the arm of a rollout; without one it is live."""
    return load_route(name, user).choose_target(routing_key)


def load_route(name: str, user: User | None = None) -> Route:
    """`name` is that of a model, of a deployment or, for admins and commands (no `user`), DEPLOYMENT@NUMBER."""
    reference = _REVISION_REFERENCE.fullmatch(name) if user is None or user.is_admin else None
    deployment = _find_deployment(reference[1] if reference else name, user)
    if deployment is None:
        return Route(Target.from_model(_require_generative(catalog.find_model(name, user))))
    if reference:
        return Route(Target.from_revision(revisions.find_revision(deployment, int(reference[2]))))
    return _build_route(deployment)


def resolve_for_job(run: Run, name: str) -> Target:
    """As `catalog.find_for_job`. A deployment stays at the revision that was live when the job first asked."""
    pins = run.state.get("revision_pins", {})
    if name not in pins and not _find_deployment(name.partition("@")[0], None):
        return Target.from_model(catalog.find_for_job(run, name))
    if name not in pins:
        run.save(revision_pins=pins | {name: resolve(name).reference})
    return resolve(run.state["revision_pins"][name])


def list_deployments(user: User | None) -> list[Deployment]:
    """Return the deployments that `user` may call and that can answer."""
    deployments = Deployment.objects.visible_to(user).filter(live__model__is_ready=True)
    return list(deployments.exclude(name__in=LanguageModel.objects.values("name")).select_related(*_RELATED))


def get_default_name(user: User | None) -> str:
    """Return the name that a new chat starts with: the default model's, unless its deployment adds anything to it."""
    model, deployment = catalog.get_default_model(user), _find_deployment(DEFAULT_DEPLOYMENT, user)
    live = deployment.live if deployment else None
    if (
        deployment
        and live
        and not live.problem
        and (deployment.has_rollout or live.model != model or live.has_settings)
    ):
        return deployment.name
    return model.name if model else ""


def _find_deployment(name: str, user: User | None) -> Deployment | None:
    """Only the default deployment can share its name with a model, and then the name means the model."""
    if not catalog.NAME.fullmatch(name):
        return None
    deployments = Deployment.objects.visible_to(user).filter(name=name)
    return deployments.exclude(name__in=LanguageModel.objects.values("name")).select_related(*_RELATED).first()


def _require_generative(model: LanguageModel) -> LanguageModel:
    if not model.is_generative:
        raise Unsupported(f"{model} does not write text. Choose another model.")
    return model


def _build_route(deployment: Deployment) -> Route:
    if deployment.live is None:
        raise Unavailable(f"{deployment} cannot answer: it has no live revision.")
    live = Target.from_revision(deployment.live)
    if deployment.candidate is None or deployment.candidate.problem or not deployment.has_rollout:
        return Route(live)
    candidate = Target.from_revision(deployment.candidate)
    live.rollout = candidate.rollout = deployment.candidate.number
    if deployment.shadow:
        live.shadow = replace(candidate, fallback=None)
    if candidate.fallback is None:  # so that a broken candidate fails no request
        candidate.fallback = live.fallback if live.model == candidate.model else live.model
    return Route(live, candidate, deployment.traffic)
