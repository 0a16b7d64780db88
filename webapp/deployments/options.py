"""What an admin can set, from which the forms, the command and the API are made; and the options of this app's jobs."""

from typing import Literal

from webapp.catalog.limits import MAX_SYSTEM_PROMPT_LENGTH
from webapp.catalog.models import LanguageModel
from webapp.datasets.models import Version
from webapp.documents.actions import list_collection_choices
from webapp.jobs.options import JobOptions, define_option
from webapp.rubrics.lookup import list_rubric_choices


def list_model_choices() -> list[tuple[str, str]]:
    return [(model.name, model.name) for model in LanguageModel.objects.visible_to(None).filter_generative().ready()]


def list_base_model_choices() -> list[tuple[str, str]]:
    models = LanguageModel.objects.visible_to(None).ready().filter(kind__in=["causal", "encoder"])
    return [("", "The one that the deployed model was tuned from"), *((model.name, model.name) for model in models)]


def list_test_set_choices() -> list[tuple[str, str]]:
    names = Version.objects.published().test_sets().order_by("name").values_list("name", flat=True).distinct()
    return [(name, name) for name in names]


class DeploymentChanges(JobOptions):
    """An option that is left out stays as it is. An empty string clears one that is text."""

    # A change to any of these makes a revision.
    model: str | None = define_option(None, choices=list_model_choices, help="The model that answers.")
    system_prompt: str | None = define_option(
        None,
        multiline=True,
        max_length=MAX_SYSTEM_PROMPT_LENGTH,
        help="For conversations that have none. Without it, the model's own applies.",
    )
    collection: str | None = define_option(
        None, choices=list_collection_choices, help="Documents whose passages are retrieved for each message."
    )
    fallback: str | None = define_option(
        None,
        choices=list_model_choices,
        metavar="MODEL",
        help="It gets the prompt after an error, a timeout, a context overflow or an answer that breaks its schema.",
    )
    timeout: float | None = define_option(
        None, ge=0.1, le=600, metavar="SECONDS", help="Seconds without a token before the fallback answers."
    )
    min_accuracy: float | None = define_option(
        None,
        label="Minimum accuracy",
        ge=0,
        le=0.9999,
        help="Such as 0.95. The model then answers only where it is confident enough to reach that on the test set, "
        "and the fallback answers the rest. 0 switches this off.",
    )
    temperature: float | None = define_option(None, ge=0, le=5, help="For requests that give none.")
    top_p: float | None = define_option(None, label="Top-p", gt=0, le=1, help="For requests that give none.")
    max_tokens: int | None = define_option(
        None, label="Max new tokens", ge=1, le=2**31 - 1, help="A request can lower this limit, and not raise it."
    )
    unset: list[Literal["temperature", "top_p", "max_tokens"]] = define_option([], help="Remove a sampling default.")
    tools: str | None = define_option(
        None, multiline=True, metavar="JSON", help="A JSON list of tool definitions, which chat offers to the model."
    )
    note: str = define_option("", max_length=200, help="Why the revision was made.")

    # Which revision gets how much traffic.
    revision: int | None = define_option(
        None, ge=1, le=2**31 - 1, metavar="NUMBER", help="Start from this revision instead of the live one."
    )
    traffic: float | None = define_option(
        None, ge=0, le=1, metavar="SHARE", help="The candidate's share of requests, from 0 to 1. At 1 it becomes live."
    )
    shadow: bool | None = define_option(None, help="Send the candidate a copy of each request, and discard its answer.")
    force: bool = define_option(False, label="Skip the test set", help="Give it traffic without running the test set.")

    # The deployment's own settings.
    test_set: str | None = define_option(
        None,
        choices=list_test_set_choices,
        max_length=120,
        help="A revision must be within the margin of the live one on it.",
    )
    rubric: str | None = define_option(
        None,
        choices=list_rubric_choices,
        max_length=120,
        help="It scores the test set and stored replies. Without it, answers must match the expected ones.",
    )
    judge: str | None = define_option(
        None, choices=list_model_choices, max_length=120, metavar="MODEL", help="For the rubric's questions."
    )
    margin: float | None = define_option(
        None, ge=0, le=1, help="How much lower a revision's pass rate may be, such as 0.02 for 2 points."
    )
    published: bool | None = define_option(None, label="Every user may call it", help="Otherwise only admins may.")


class NewDeployment(DeploymentChanges):
    name: str = define_option(positional=True, max_length=100, help="What applications send as the model.")


class RecipeOptions(JobOptions):
    """An option that is left out stays as it is, and an empty string clears it."""

    base_model: str | None = define_option(
        None,
        choices=list_base_model_choices,
        max_length=100,
        metavar="MODEL",
        help="A language model is tuned by SFT, and an encoder as a classifier.",
    )
    schedule: str | None = define_option(
        None, max_length=100, metavar="CRON", help="A cron expression, such as '0 3 * * 1' for Mondays at 03:00."
    )
    webhook: str | None = define_option(
        None, max_length=1000, metavar="URL", help="It gets a POST with JSON when a refresh ends."
    )


class Prices(JobOptions):
    input_price: float | None = define_option(None, ge=0, le=10**9, help="For a million prompt tokens.")
    output_price: float | None = define_option(None, ge=0, le=10**9, help="For a million generated tokens.")


class KeyLimits(JobOptions):
    requests_per_minute: int | None = define_option(
        None, ge=1, le=10**9, help="It replaces the limit of 3,000 that the owner's other keys share."
    )
    monthly_budget: float | None = define_option(
        None, ge=0, le=10**12, help="Once the key has cost this much in a calendar month, its requests get 429."
    )


class GateOptions(JobOptions):
    revision_id: int
    live_id: int | None  # when the job was submitted
    traffic: float
    shadow: bool
    force: bool


class ScoringOptions(JobOptions):
    deployment_id: int
    rubric: str = define_option(refers_to="rubric")
    judge: str = define_option("", refers_to="model")


class RefreshOptions(JobOptions):
    deployment_id: int
    base_model: str = define_option(refers_to="model")


class OfferOptions(JobOptions):
    deployment_id: int


class NotificationOptions(JobOptions):
    refresh_run_id: int
