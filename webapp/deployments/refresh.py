"""Refresh: training on a deployment's stored traffic, and offering the result as a candidate that has no traffic.

A run is a chain of three jobs: collect, train, and offer. The sweeper starts those that are due and reports on those
that have ended, each by one conditional UPDATE, so that several web processes do either exactly once.
"""

import logging
from datetime import datetime
from typing import Any

from cronsim import CronSim, CronSimError
from django.db import IntegrityError, transaction
from django.utils import timezone

from inference.errors import Refused
from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog import revisions
from webapp.catalog.models import Deployment, Kind, LanguageModel
from webapp.datasets import versions
from webapp.datasets.models import DatasetKind, Version
from webapp.deployments import actions, gate, lookup, webhooks
from webapp.deployments.models import RefreshRecipe, RefreshRun
from webapp.deployments.options import OfferOptions, RecipeOptions, RefreshOptions
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.jobs.run import Run

logger = logging.getLogger(__name__)
Outcome = RefreshRun.Outcome
METHODS: dict[str, str] = {Kind.CAUSAL: "sft", Kind.ENCODER: "classify"}  # by the kind of the base model


def get_recipe(deployment: Deployment) -> RefreshRecipe:
    return RefreshRecipe.objects.filter(deployment=deployment).first() or RefreshRecipe(deployment=deployment)


@transaction.atomic
def save_recipe(deployment: Deployment, options: RecipeOptions) -> RefreshRecipe:
    """Change what `options` gives. An empty string clears a setting."""
    recipe = get_recipe(deployment)
    if options.base_model is not None:
        recipe.base_model = options.base_model
    if options.webhook is not None:
        recipe.webhook = options.webhook and webhooks.validate_url(options.webhook)
    if options.schedule is not None and options.schedule != recipe.schedule:
        recipe.schedule = options.schedule
        recipe.next_run = compute_next_run(recipe.schedule) if recipe.schedule else None
    if recipe.base_model or recipe.schedule:
        find_base_model(recipe)
    recipe.save()
    return recipe


def compute_next_run(schedule: str) -> datetime:
    try:
        if len(schedule.split()) != 5:
            raise CronSimError("It needs five fields")
        return next(CronSim(schedule, timezone.localtime()))
    except (CronSimError, StopIteration) as error:
        cause = str(error) or "It never comes due"
        raise Refused(f"--schedule is not a cron expression such as '0 3 * * 1': {cause}.") from None


def find_base_model(recipe: RefreshRecipe) -> LanguageModel:
    """Return the recipe's base model, or else the untuned ancestor of the latest revision's model that can be tuned."""
    if recipe.base_model:
        model = catalog.find_model(recipe.base_model)
        if model.kind not in METHODS:
            raise Refused(f"--base-model must be a Hugging Face language model or an encoder, and {model} is neither.")
        return model
    deployment = recipe.deployment
    for revision in [*revisions.iter_history(deployment), *deployment.revisions.order_by("-number")]:
        if revision.model and (origin := revision.model.get_lineage()[-1]).kind in METHODS and not origin.archived:
            return origin
    raise Refused(f"{deployment} has no model that can be tuned here. Name one to start from with --base-model.")


def start_refresh(deployment: Deployment, user: User | None = None) -> RefreshRun:
    report_ended_runs()
    options = RefreshOptions(deployment_id=deployment.pk, base_model=find_base_model(get_recipe(deployment)).name)
    try:
        with transaction.atomic():
            job = jobs.submit("deployment-refresh", f"Refresh {deployment}", options, user=user)
            return RefreshRun.objects.create(deployment=deployment, job=job)
    except IntegrityError:
        raise Refused(f"A refresh of {deployment} is running already.") from None


def start_due_runs() -> None:
    """Runs that were missed while no web process ran become one run."""
    for recipe in RefreshRecipe.objects.filter(next_run__lte=timezone.now()).select_related("deployment"):
        with transaction.atomic():
            unclaimed = RefreshRecipe.objects.filter(pk=recipe.pk, next_run=recipe.next_run)
            if unclaimed.update(next_run=compute_next_run(recipe.schedule)):
                try:
                    start_refresh(recipe.deployment)
                except Refused as error:
                    logger.warning("The scheduled refresh of %s did not start: %s", recipe.deployment, error)


def report_ended_runs() -> None:
    for refresh_run in RefreshRun.objects.filter(outcome="").select_related("job", "deployment"):
        chain = refresh_run.list_jobs()
        last_job = next((job for job in chain if job.status != Job.Status.DONE), chain[-1])
        if last_job.active:
            continue
        refresh_run.outcome = last_job.result.get("outcome", Outcome.FAILED)
        refresh_run.message = last_job.result.get("message") or last_job.error or f"“{last_job}” was cancelled."
        with transaction.atomic():
            unreported = RefreshRun.objects.filter(pk=refresh_run.pk, outcome="")
            if unreported.update(outcome=refresh_run.outcome, message=refresh_run.message):
                webhooks.submit_notification(refresh_run)


def collect_and_train(run: Run) -> dict[str, Any]:
    """The first job: freeze the training data, and queue the training and the offer behind it."""
    from webapp.deployments.training_data import collect_training_data  # It loads numpy.
    from webapp.tuning import actions as tuning

    if run.job.followers.exists():  # An earlier attempt died just after queueing them.
        return {}
    options = run.get_options(RefreshOptions)
    deployment, base_model = lookup.find_by_id(options.deployment_id), catalog.find_for_job(run, options.base_model)
    run.report_progress(0, 0, "Masking and deduplicating stored traffic")
    data = collect_training_data(deployment, base_model)
    if not data.records:
        return {"outcome": Outcome.UNCHANGED, "message": "There is no stored traffic to learn from. Send store=true."}
    name, source = (
        deployment.make_dataset_name("traffic"),
        f"Stored traffic and feedback of the deployment {deployment}",
    )
    traffic = versions.freeze(name, data.records, sources=[source], filters=data.filters, user=run.job.user)
    run.log(f"{traffic} has {traffic.records:,} records. {'. '.join(data.filters)}.")
    trained = LanguageModel.objects.filter(parent=base_model, versions__name=name)
    if previous_model := trained.filter(versions__content_hash=traffic.content_hash).first():
        return {"outcome": Outcome.UNCHANGED, "message": f"There is nothing new since {previous_model} was trained."}
    model_name = f"{deployment.name[:80]}-refresh-{run.job.pk}"
    datasets = [traffic, *_list_earlier_datasets(deployment, base_model, name)]
    recipe = tuning.build_recipe(METHODS[base_model.kind], model_name, base_model.name, datasets)
    with run.open_fenced_transaction():
        training_job = tuning.start(recipe, run.job.user, after=run.job)[-1]
        offer = OfferOptions(deployment_id=deployment.pk)
        jobs.submit(
            "deployment-offer", f"Offer {model_name} to {deployment}", offer, user=run.job.user, after=training_job
        )
    return {"dataset": str(traffic)}


def _list_earlier_datasets(deployment: Deployment, base_model: LanguageModel, traffic_name: str) -> list[Version]:
    """Return the examples that the live model has learned since `base_model`, so that its successor knows them too."""
    lineage = deployment.live.model.get_lineage() if deployment.live and deployment.live.model else []
    stages = lineage[: lineage.index(base_model)] if base_model in lineage else []
    datasets = Version.objects.published().filter(kind=DatasetKind.INSTRUCTIONS).exclude(name=traffic_name)
    return list(datasets.filter(pk__in=[version.pk for stage in stages for version in stage.versions.all()]))


def offer_candidate(run: Run) -> dict[str, Any]:
    """The last job: make a revision with the new model, test it, and make it the candidate, with no traffic."""
    deployment = lookup.find_by_id(run.get_options(OfferOptions).deployment_id)
    model = run.job.after.made.first() if run.job.after else None
    if model is None:
        return {"outcome": Outcome.FAILED, "message": "The training made no model."}
    if "revision" not in run.state:
        with run.open_fenced_transaction():
            run.save(revision=actions.add_model_revision(deployment, model, run.job).number)
    revision = revisions.find_revision(deployment, run.state["revision"])
    result = gate.evaluate_revision(run, revision)
    summary = {"revision": revision.number, "model": model.name}
    if result and not result.passed:
        return summary | {"outcome": Outcome.REFUSED, "message": f"{model} is refused. {result.explanation}"}
    with run.open_fenced_transaction(), revisions.lock_deployment(deployment):
        if not deployment.has_rollout:  # A rollout in progress keeps its candidate.
            revisions.set_candidate(deployment, revision)
    explanation = result.explanation if result else "It is untested, since the deployment has no test set."
    message = f"{model} is offered as revision {revision.number}, with no traffic. {explanation}"
    return summary | {"outcome": Outcome.OFFERED, "message": message}
