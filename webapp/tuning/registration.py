"""Enters a trained model in the catalog, with the serving defaults that follow from its run."""

from typing import Any

from training.config.task import Finished
from training.data.answer_format import AnswerFormat
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.tuning.recipe import Recipe


def register_model(
    run: Run, recipe: Recipe, parent: LanguageModel | None, storage_key: str, finished: Finished
) -> LanguageModel:
    settings = recipe.settings
    fields: dict[str, Any] = {
        "stored" if settings.tuning == "full" else "adapter": storage_key,
        "info": finished.info,
        "quantize": "none",
        "answer_format": finished.answer_format,
    }
    if parent and settings.description.generates_text:
        fields |= _derive_serving_fields(recipe, parent, finished)
    return catalog.register(
        _choose_name(run, recipe.name),
        Kind(settings.description.makes),
        parent=parent,
        versions=recipe.versions,
        job=run.job,
        method=settings.method,
        held_out=(finished.result["held_out"] or {}) | {"comparison": finished.result["comparison"]},
        **fields,
    )


def _derive_serving_fields(recipe: Recipe, parent: LanguageModel, finished: Finished) -> dict[str, Any]:
    settings = recipe.settings
    # Methods that imitate given answers decide the format anew. The others only choose among the model's answers.
    if settings.description.data.form in ("answers", "text"):
        answer_format = _merge_labels(finished.answer_format, parent.answer_format)
    else:
        answer_format = parent.answer_format
    parent_temperature = None if parent.answer_format else parent.temperature
    return {
        # A QLoRA adapter compensates for the rounding of the weights that it was tuned on.
        "quantize": "nf4" if settings.tuning == "qlora" else parent.quantize,
        "dtype": parent.dtype,
        "info": finished.info | parent.info,
        "answer_format": answer_format,
        "temperature": 0 if answer_format else parent_temperature,
    }


def _merge_labels(answer_format: AnswerFormat, parent_format: AnswerFormat) -> AnswerFormat:
    """Further training on some of a model's labels, such as on corrections, keeps its other labels allowed."""
    labels, parent_labels = set(answer_format.get("labels", ())), set(parent_format.get("labels", ()))
    return {"labels": sorted(labels | parent_labels)} if labels & parent_labels else answer_format


def _choose_name(run: Run, name: str) -> str:
    """Return `name`, or another if it has been taken during the run. The jobs that follow are told of the change."""
    if not LanguageModel.objects.filter(name=name).exists():
        return name
    new_name = f"{name[:80]}-job-{run.job.pk}"
    run.log(f"The name {name} has been taken meanwhile, so the model is called {new_name}.")
    for follower in run.job.followers.filter(params__model=name):  # They are of several kinds.
        Job.objects.filter(pk=follower.pk).update(params=follower.params | {"model": new_name})
    return new_name
