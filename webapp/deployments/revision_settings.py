"""The fields of a new revision: those of the one that it is based on, with an admin's changes, validated."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from inference.errors import Refused
from inference.wire.chat import WireTools
from webapp.catalog import actions as catalog
from webapp.catalog.models import Deployment, LanguageModel, Revision
from webapp.datasets import test_sets
from webapp.deployments.options import DeploymentChanges
from webapp.documents.actions import find_collection

SAMPLING_SETTINGS = ("temperature", "top_p", "max_tokens")


def copy_fields(revision: Revision | None) -> dict[str, Any]:
    """Return the fields that decide how `revision` answers, or their defaults."""
    source = revision or Revision()
    return {name: getattr(source, name) for name in (*Revision.SETTINGS, "min_confidence", "calibration")}


def apply_changes(deployment: Deployment, base: Revision | None, changes: DeploymentChanges) -> dict[str, Any]:
    """Return `copy_fields(base)` after `changes`. A threshold that no longer applies is dropped, to be calibrated."""
    original = copy_fields(base)
    fields = dict(original)
    if changes.model:
        fields["model"] = _find_generative_model(changes.model)
    if changes.fallback is not None:
        fields["fallback"] = _find_generative_model(changes.fallback) if changes.fallback else None
    if changes.system_prompt is not None:
        fields["system_prompt"] = catalog.clean_system_prompt(changes.system_prompt)
    if changes.collection is not None:
        fields["collection"] = find_collection(changes.collection) if changes.collection else None
    if changes.tools is not None:
        fields["tools"] = _parse_tools(changes.tools)
    if changes.timeout is not None:
        fields["timeout_seconds"] = changes.timeout
    if changes.min_accuracy is not None:
        fields["min_accuracy"] = changes.min_accuracy or None
    sampling = fields["sampling"] | changes.model_dump(include=set(SAMPLING_SETTINGS), exclude_none=True)
    fields["sampling"] = {name: value for name, value in sampling.items() if name not in changes.unset}
    if fields["fallback"] == fields["model"] and changes.fallback is None and not fields["min_accuracy"]:
        fields["fallback"] = None  # The fallback has become the model.
    calibrated_fields = (*Revision.ANSWER_SETTINGS, "min_accuracy")
    has_new_test_set = changes.min_accuracy and fields["calibration"].get("test_set") != _get_test_set(deployment)
    if has_new_test_set or any(fields[name] != original[name] for name in calibrated_fields):
        fields |= {"min_confidence": None, "calibration": {}}
    if fields != original:
        _validate_fields(deployment, fields)
    return fields


def _get_test_set(deployment: Deployment) -> str:
    return deployment.test_set and str(test_sets.find_test_set(deployment.test_set))


def _find_generative_model(name: str) -> LanguageModel:
    if Deployment.objects.filter(name=name).exists() and not LanguageModel.objects.filter(name=name).exists():
        raise Refused(f"{name} is a deployment, and a revision needs a model.")
    model = catalog.find_model(name)
    if not model.is_generative:
        raise Refused(f"{model} does not write text, so it cannot be deployed.")
    return model


def _parse_tools(text: str) -> list[Any]:
    try:
        tools = TypeAdapter(WireTools).validate_json(text.strip() or "[]")
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or "the list"
        raise Refused(
            f"--tools must be a JSON list of OpenAI's tool definitions ({location}: {first['msg']})."
        ) from None
    if "\\u0000" in text:
        raise Refused("--tools cannot hold a NUL character.")
    return tools


def _validate_fields(deployment: Deployment, fields: dict[str, Any]) -> None:
    model, fallback = fields["model"], fields["fallback"]
    if model is None:
        raise Refused("The model of that revision has been deleted. Give --model.")
    if model == fallback:
        raise Refused(f"--fallback must be another model than {model}.")
    if fields["system_prompt"] and not any(
        deployed.takes_system_prompt for deployed in filter(None, [model, fallback])
    ):
        raise Refused(f"{model} ({model.get_kind_display()}) cannot follow a system prompt. Clear --system-prompt.")
    if fields["min_accuracy"]:
        if fallback is None:
            raise Refused("--min-accuracy needs --fallback, which answers where the model is not confident.")
        if not deployment.test_set and fields["min_confidence"] is None:
            raise Refused("--min-accuracy needs --test-set, on which the confidence threshold is calibrated.")
        if not model.info.get("logprobs", True):
            raise Refused(f"--min-accuracy needs log-probabilities, which the server of {model} does not give.")
