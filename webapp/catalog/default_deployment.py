"""The deployment that new chats start with. Promoting a model adds a revision to it, and withdrawing one rolls back."""

from inference.errors import Refused
from webapp.accounts.models import User
from webapp.catalog import revisions
from webapp.catalog.models import DEFAULT_DEPLOYMENT, Deployment, LanguageModel, Revision


def promote_model(model: LanguageModel, user: User | None = None) -> None:
    """Make `model` live, with the live revision's other settings. A confidence threshold is of one model, and goes."""
    deployment, _ = Deployment.objects.get_or_create(name=DEFAULT_DEPLOYMENT)
    with revisions.lock_deployment(deployment):
        live = deployment.live
        if live and live.model == model:
            return
        if live and deployment.test_set:
            raise Refused(
                f"The deployment {deployment} has a test set, which a new model must pass. "
                f"Add a revision on its page, or run `whetstone deployment update {deployment} --model {model}`."
            )
        fields = {name: getattr(live, name) for name in Revision.SETTINGS} if live else {}
        fields |= {"model": model, "min_accuracy": None}
        if fields.get("fallback") == model:
            fields["fallback"] = None
        revisions.activate(deployment, revisions.add_revision(deployment, **fields, author=user))


def was_promoted(model: LanguageModel) -> bool:
    deployment = Deployment.objects.filter(name=DEFAULT_DEPLOYMENT).first()
    return bool(deployment and any(revision.model_id == model.pk for revision in revisions.iter_history(deployment)))


def withdraw_model(model: LanguageModel) -> None:
    """If `model` is live, return to the latest revision with another published model, or else to the oldest model."""
    deployment = Deployment.objects.filter(name=DEFAULT_DEPLOYMENT, live__model=model).first()
    if deployment is None:
        return
    others = (
        LanguageModel.objects.filter(published=True, archived=False).filter_generative().ready().exclude(pk=model.pk)
    )
    with revisions.lock_deployment(deployment):
        other_ids = set(others.values_list("pk", flat=True))
        deployment.live = revisions.find_previous(deployment, lambda revision: revision.model_id in other_ids)
        revisions.set_candidate(deployment, None)
        if deployment.live is None and (oldest := others.order_by("pk").first()):
            revisions.activate(
                deployment, revisions.add_revision(deployment, model=oldest, note=f"{model} was withdrawn")
            )
