"""Starting training jobs, and asking a reward model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from django.db import transaction

from inference.errors import Refused, Unavailable
from inference.messages import Message, make_assistant_message
from training.config.descriptions import METHODS, TRAIN_METHODS, MethodDescription
from training.config.estimate import MemoryPlan
from training.config.settings import OPTIONS, Settings, list_method_options
from training.records import Record
from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog.measuring import get_architecture
from webapp.catalog.models import LanguageModel
from webapp.datasets import versions
from webapp.datasets.models import DatasetKind, Version
from webapp.evals import suites as benchmark_suites
from webapp.evals.post_training import check_verdict_options
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.tuning import checks, planning, rewards
from webapp.tuning.models import Input
from webapp.tuning.options import IMITATIONS, TrainJob, TrainOptions
from webapp.tuning.recipe import Recipe
from webapp.tuning.rewards import Finder, RewardChoice
from webapp.tuning.verdict_options import split_verdict_options

WINDOW_BYTES = 2000  # A long document counts as one record for each of these.
GUIDE_OPTIONS = {"": (), "reward": tuple(rewards.KINDS), "teacher": ("teacher", "imitate")}
# What DPO takes over from the run before it in a chain.
CHAINED_SETTINGS = ("held_out", "precision", "seed", "devices", "tuning", "lora_rank")
log = logging.getLogger(__name__)


def list_suites() -> list[tuple[str, str]]:
    """The sets of benchmarks that can end a chain."""
    return benchmark_suites.CHOICES


def list_suitable_methods(version: Version) -> dict[str, MethodDescription]:
    """The methods that can learn from this dataset alone."""
    return {
        name: description
        for name, description in TRAIN_METHODS.items()
        if checks.is_suitable(version, description)
        and (description.data.form != "labelled" or checks.has_bad_answers(version))
        and (description.data.form != "class" or planning.has_label_answers(version))
    }


def describe_guide(job: TrainJob) -> tuple[str, str] | None:
    """Return the role and the name of a training job's reward or teacher."""
    if not job.guide:
        return None
    return "Teacher" if job.settings.description.guide == "teacher" else rewards.KINDS[job.reward_kind], job.guide


def resolve_options(options: TrainOptions) -> Recipe:
    return build_recipe(**options.model_dump(exclude={"then_dpo", "then_evaluate"}))


def submit(options: TrainOptions, user: User | None = None, find: Finder = catalog.find_model) -> list[Job]:
    """Queue the run that a form, the command or the API asks for, and the jobs that follow it."""
    then_dpo = versions.find(options.then_dpo) if options.then_dpo else None
    return start(resolve_options(options), user, then_dpo, options.then_evaluate, find=find)


def build_recipe(
    method: str,
    name: str,
    model: str,
    datasets: Sequence[str | Version],
    validation: Sequence[str | Version] = (),
    **options: Any,
) -> Recipe:
    """`options` are settings and GUIDE_OPTIONS. One that is missing, None, False or empty takes its default."""
    if method not in METHODS:
        raise Refused(f"There is no method called {method[:40]!r}. Choose {', '.join(TRAIN_METHODS)}.")
    if method == "distill" and options.get("imitate") == "on-policy":
        method = "on_policy_distill"
    guide = METHODS[method].guide
    verdict, options = split_verdict_options(METHODS[method], options)
    chosen = {key: value for key, value in options.items() if value not in (None, "") and value is not False}
    for key in chosen:
        if key not in (*list_method_options(method), *GUIDE_OPTIONS[guide]):
            raise Refused(f"{key[:40].replace('_', ' ').capitalize()} has no meaning for {METHODS[method].label}.")
    data, held_out = _resolve_versions(datasets), _resolve_versions(validation)
    if held_out:
        chosen["held_out"] = 0
    fields: dict[str, Any] = {"validation": held_out, "verdict": verdict}
    if guide == "reward":
        reward = RewardChoice.from_options(**{kind: chosen.get(kind) for kind in rewards.KINDS})
        fields |= {"guide": reward.name, "reward_kind": reward.kind, "judge": reward.judge}
    if guide == "teacher":
        only_prompts = any(version.kind == DatasetKind.PROMPTS for version in data)
        imitate = chosen.get("imitate", "answers" if only_prompts else "tokens")
        if imitate not in IMITATIONS:
            raise Refused(f"Imitate is one of {', '.join(IMITATIONS)}.")
        fields |= {"guide": chosen.get("teacher", ""), "imitate": imitate}
    options = {key: value for key, value in chosen.items() if key in OPTIONS}
    settings = build_settings(method, model, data, fields.get("reward_kind"), **options)
    return Recipe(name, model, data, settings, **fields)


def build_settings(
    method: str, model_name: str, data: Sequence[Version], reward_kind: str | None, **chosen: Any
) -> Settings:
    """Return what was `chosen`, and elsewhere the defaults for this model, data and kind of reward."""
    if reward_kind == "checker" and METHODS[method].uses_group_advantages:  # A checker cannot be gamed as a model can.
        chosen.setdefault("beta", 0.0)
    record_count = sum(
        max(version.records, version.size // WINDOW_BYTES if version.kind == DatasetKind.TEXT else 0)
        for version in data
    )
    has_labels = method == "sft" and not chosen.get("free_text") and bool(planning.infer_labels(data))
    width = _get_model_width(model_name, METHODS[method])
    return Settings.from_defaults(method, record_count, width=width, has_labels=has_labels, **chosen)


def _get_model_width(name: str, description: MethodDescription) -> int:
    """Return the hidden size of the model called `name`, or 0 if it is unknown. `check` refuses an unsuitable model."""
    model = LanguageModel.objects.ready().filter(name=name, kind__in=description.starts_from).first()
    if model is None or checks.is_elmo(model):
        return 0
    try:
        return get_architecture(model).width
    except Unavailable as error:  # The worker may reach what this machine cannot.
        log.warning("The default learning rate does not follow the size of %s: %s", model, error)
        return 0


def _resolve_versions(references: Sequence[str | Version]) -> list[Version]:
    return list(
        dict.fromkeys(versions.find(reference) if isinstance(reference, str) else reference for reference in references)
    )


def check(recipe: Recipe, find: Finder = catalog.find_model) -> tuple[LanguageModel | None, LanguageModel | None]:
    """Refuses a recipe whose models or data do not suit its method. Returns the model to start from and the guide."""
    models = checks.find_models(recipe, find)
    checks.check_data(recipe)
    check_verdict_options(recipe.verdict)
    return models


def estimate(recipe: Recipe, find: Finder = catalog.find_model) -> tuple[MemoryPlan, str]:
    """The plan on the largest device, and that device's name."""
    device, name = planning.find_largest_device()
    return planning.build_estimator(recipe, *check(recipe, find), device).plan(), name


def start(
    recipe: Recipe,
    user: User | None = None,
    then_dpo: Version | None = None,
    suite: str = "",
    after: Job | None = None,
    find: Finder = catalog.find_model,
) -> list[Job]:
    """Queue a run, and the chain after it: all of it or none. The run waits for the job `after`."""
    model, guide = check(recipe, find)
    if not recipe.settings.description.generates_text and (then_dpo or suite):
        raise Refused("The result writes no text, so neither DPO nor a benchmark can follow it.")
    recipes = [recipe]
    if then_dpo:
        chained_settings = {name: getattr(recipe.settings, name) for name in CHAINED_SETTINGS}
        # The defaults follow the size of `recipe.model`, since the model that DPO starts from does not exist yet.
        dpo_recipe = build_recipe("dpo", f"{recipe.name}-dpo", recipe.model, [then_dpo], **chained_settings)
        recipes.append(replace(dpo_recipe, model=recipe.name, verdict=recipe.verdict))
        checks.check_data(recipes[-1])
    if suite and not recipe.verdict.baseline:
        benchmark_suites.check_suite(suite, None if then_dpo or recipe.settings.from_scratch else model)
    if recipe.teacher_writes:
        versions.check_name(get_teacher_dataset_name(recipe))
    needs = [_estimate_min_memory(chain_recipe, model, guide) for chain_recipe in recipes]
    chain: list[Job] = []
    with transaction.atomic():
        for chain_recipe, memory_mb in zip(recipes, needs, strict=True):
            checks.check_name(chain_recipe.name)
            gpus = chain_recipe.settings.devices if chain_recipe.settings.devices > 1 else 0
            job = after = jobs.submit(
                "train",
                chain_recipe.title,
                chain_recipe.to_job(),
                user=user,
                after=after,
                gpus=gpus,
                memory_mb=memory_mb,
            )
            Input.objects.bulk_create(
                Input(job=job, version=version) for version in {*chain_recipe.versions, *chain_recipe.validation}
            )
            chain.append(job)
        if suite:
            chain.append(
                benchmark_suites.submit_after(
                    recipes[-1].name, user, chain[-1], suite, recipe.verdict.baseline, recipe.verdict.margin
                )
            )
    return chain


def get_teacher_dataset_name(recipe: Recipe) -> str:
    return recipe.name.translate(str.maketrans(":+/", "---"))[:90] + "-answers"


def _estimate_min_memory(recipe: Recipe, model: LanguageModel | None, guide: LanguageModel | None) -> int:
    """What a device must have, however slowly the run then goes."""
    if not (model or recipe.settings.from_scratch):
        return 0
    full_device = replace(planning.find_largest_device()[0], free_mb=0)
    try:
        return min(2**31 - 1, planning.build_estimator(recipe, model, guide, full_device).plan().memory_mb)
    except Unavailable as error:  # The worker may reach what this machine cannot.
        log.warning("The memory for %s cannot be estimated: %s", recipe.name, error)
        return 0


@transaction.atomic
def score(reward_model: str, prompt: str, texts: list[str], user: User | None = None) -> list[float]:
    context: list[Message] = [{"role": "user", "content": prompt}] if prompt else []
    choice = RewardChoice("reward_model", reward_model)
    reward = choice.build(choice.find(), str(user.pk) if user else "")
    return reward([(Record(context), make_assistant_message(text)) for text in texts])
