"""Whether a recipe can be carried out, found out before its job is queued."""

from inference.errors import Refused, Unsupported
from training.config.descriptions import MethodDescription
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets import test_sets
from webapp.datasets.models import DatasetKind, Version
from webapp.jobs.models import Job
from webapp.tuning import planning
from webapp.tuning.recipe import Recipe
from webapp.tuning.rewards import Finder, find_generator


def find_models(recipe: Recipe, find: Finder = catalog.find_model) -> tuple[LanguageModel | None, LanguageModel | None]:
    """The model to start from and the guide, if the recipe can be carried out with them."""
    description = recipe.settings.description
    if not (recipe.model or recipe.settings.from_scratch):
        raise Refused("Choose the model to start from.")
    model = find(recipe.model) if recipe.model else None
    if model and model.kind not in description.starts_from:
        kinds = " or ".join(Kind(kind).label.lower() for kind in description.starts_from)
        needs = f"needs the original weights of a Hugging Face {kinds}" if kinds else "starts from nothing"
        raise Unsupported(
            f"{model} ({model.get_kind_display()}) cannot be tuned with {description.label}, which {needs}."
        )
    if model and is_elmo(model):
        raise Unsupported(f"{model} is an ELMo, which can only be trained from nothing.")
    if description.guide != "teacher":
        return model, recipe.reward.find(find) if recipe.reward else None
    if not recipe.guide:
        raise Refused(f"{description.label} needs a teacher.")
    teacher = find_generator(recipe.guide, find)
    if recipe.imitate != "answers" and teacher.kind != Kind.CAUSAL:
        raise Unsupported(
            f"{teacher} ({teacher.get_kind_display()}) does not share the student's vocabulary, so its token "
            "distributions cannot be learned. Let the teacher write answers instead."
        )
    return model, teacher


def is_elmo(model: LanguageModel) -> bool:
    """It is an encoder that transformers cannot load."""
    return model.info.get("serving_path") == "ELMo"


def is_suitable(version: Version, description: MethodDescription) -> bool:
    return version.kind in description.data.dataset_kinds and bool(version.pairs or not description.ranked)


def has_bad_answers(version: Version) -> bool:
    return bool(version.pairs or version.statistics.get("bad"))


def check_data(recipe: Recipe) -> None:
    description = recipe.settings.description
    if not recipe.versions:
        raise Refused("Choose a dataset to train on.")
    for version in recipe.versions:
        test_sets.require_trainable(version)
    for version in [*recipe.versions, *recipe.validation]:
        if not is_suitable(version, description) or (recipe.teacher_writes and version.kind == DatasetKind.TEXT):
            content = (
                "no ranked pair" if version.kind == DatasetKind.PREFERENCES else version.get_kind_display().lower()
            )
            raise Refused(
                f"{version} holds {content}, and {description.label} needs {description.needs} in each record."
            )
    if description.data.form == "labelled" and not any(map(has_bad_answers, recipe.versions)):
        raise Refused(f"{description.label} needs bad answers beside the good ones. With good ones alone, use SFT.")
    if recipe.reward:
        recipe.reward.filter_scorable(planning.sample_records(recipe.versions))


def check_name(name: str) -> None:
    catalog.check_name(name)
    if job := Job.objects.filter(kind="train", status__in=Job.ACTIVE, params__name=name).first():
        raise Refused(f"Job {job.pk} is already making a model called {name}.")
