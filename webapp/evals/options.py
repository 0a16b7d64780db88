"""The options of benchmark jobs, from which their form, command and API calls are made."""

from dataclasses import fields
from typing import Any

from evaluation import tasks
from training.records import DEFAULT_HELD_OUT
from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets.models import Version
from webapp.jobs.options import JobOptions, define_option
from webapp.rubrics.lookup import list_judge_choices, list_rubric_choices
from webapp.serving import routing

MAX_MODELS = 20
SUITES = {
    "held-out": "Its test set, validation set or held-out split",
    "repeat": "All that the baseline has been run on",
    "quick": "Quick: 300 items each of MMLU, CommonsenseQA and WinoGrande",
    "full": "Full: those three whole, GSM8K, SQuAD v2 and HumanEval",
}


def list_model_choices() -> list[tuple[str, str]]:
    """Return the models and deployments that can be evaluated."""
    names = LanguageModel.objects.visible_to(None).ready().exclude(kind=Kind.ENCODER).values_list("name", flat=True)
    deployments = [(deployment.name, f"{deployment} (deployment)") for deployment in routing.list_deployments(None)]
    return [*((name, name) for name in names), *deployments]


def list_dataset_choices() -> list[tuple[str, str]]:
    versions = Version.objects.published().only("name", "number", "is_test_set").order_by("-is_test_set", "name", "-pk")
    return [
        (str(version), f"{version} ({'test set' if version.is_test_set else 'held-out split'})") for version in versions
    ]


def list_test_set_choices() -> list[tuple[str, str]]:
    return [(str(version), str(version)) for version in Version.objects.published().test_sets().only("name", "number")]


def _define_number(name: str, label: str, help: str, default: int | None = None) -> Any:
    low, high = tasks.LIMITS[name]
    return define_option(default, label=label, help=help, metavar="N", ge=low, le=high, advanced=True)


class BaselineOptions(JobOptions):
    baseline: str = define_option(
        "",
        label="Baseline",
        help="The model or deployment to compare with. By default the parent.",
        metavar="MODEL",
        choices=list_model_choices,
        refers_to="model",
    )
    margin: float | None = define_option(
        None,
        label="Non-inferiority margin",
        help="How much worse than the baseline still passes: 0.02 is 2 points.",
        ge=0,
        lt=1,
    )


class RubricOptions(JobOptions):
    rubric: str = define_option(
        "",
        label="Rubric",
        help="What a reply must pass. By default it must match the expected answer.",
        metavar="NAME",
        choices=list_rubric_choices,
        refers_to="rubric",
    )
    judge: str = define_option(
        "",
        label="Judge",
        help="The LLM-as-a-judge, where one is needed. Its judgments are marked model-labelled.",
        metavar="MODEL",
        choices=list_judge_choices,
        refers_to="model",
    )


class VerdictOptions(BaselineOptions, RubricOptions):
    """How a training job's model is judged."""

    test_set: str = define_option(
        "",
        label="Test set",
        help="The new model and the baseline answer it, and that gives the verdict.",
        metavar="DATASET",
        choices=list_test_set_choices,
    )


class EvaluationOptions(BaselineOptions, RubricOptions):
    models: list[str] = define_option(
        label="Models", choices=list_model_choices, refers_to="model", min_length=1, max_length=MAX_MODELS
    )
    task: str = define_option(positional=True, help=f"{', '.join(tasks.TASKS)}, or any other task of lm-eval.")
    dataset: str | None = define_option(
        None,
        label="Dataset",
        help="A test set is scored whole. Of another dataset, only the held-out split is.",
        metavar="NAME",
        choices=list_dataset_choices,
    )
    against: str = define_option(
        "",
        label="Against",
        help="For pairwise: the model whose answers the judge sees beside this one's.",
        metavar="MODEL",
        choices=list_model_choices,
        refers_to="model",
    )
    limit: int | None = _define_number("limit", "Items", "In total, shared evenly between subjects. By default all.")
    shots: int | None = _define_number("shots", "Few-shot examples", "By default the published number.")
    samples: int = _define_number("samples", "Samples per problem", "More than one gives pass@k.", 1)
    max_tokens: int | None = _define_number("max_tokens", "Max new tokens", "By default the task's own limit.")
    seed: int = _define_number("seed", "Seed", "For few-shot examples and sampling.", tasks.BenchmarkSettings.seed)
    temperature: float | None = define_option(
        None, help="For rubric. By default each case's own, or else the model's.", ge=0, le=5, advanced=True
    )
    chat_template: bool | None = define_option(None, help="Ask in the model's chat format.", advanced=True)
    thinking: bool | None = define_option(None, help="Let a reasoning model reason before it answers.", advanced=True)
    choices_only: bool = define_option(
        False, label="Choices only", help="Hide the question, to see what the choices give away.", advanced=True
    )

    def to_settings(self) -> tasks.BenchmarkSettings:
        names = (field.name for field in fields(tasks.BenchmarkSettings))
        return tasks.BenchmarkSettings(**{name: getattr(self, name) for name in names})


class SuiteOptions(BaselineOptions):
    model: str = define_option(positional=True, refers_to="model")
    suite: str = define_option("held-out", help=f"One of {', '.join(SUITES)}.", choices=SUITES)


class EvaluationJob(BaselineOptions):
    """What the job's row holds. Its runs are rows too; those of a suite are planned when the job starts."""

    models: list[str] = define_option([], internal=True, refers_to="model")  # all that answer or judge in the runs
    model: str = define_option("", internal=True, refers_to="model")  # of a suite
    suite: str = define_option("", internal=True)
    rubric: str = define_option("", internal=True, refers_to="rubric")

    @classmethod
    def migrate_stored(cls, params: dict[str, Any]) -> dict[str, Any]:
        others = filter(None, (params.get("judge"), params.get("rival")))
        return params | {"models": [*params.get("models", ()), *others]}


class TrainingSplit(JobOptions):
    """The options of a model's training job that say which records it left out."""

    held_out: float = DEFAULT_HELD_OUT
    validation: list[int] = []  # ids of versions

    @classmethod
    def migrate_stored(cls, params: dict[str, Any]) -> dict[str, Any]:
        return params | params.get("settings", {})
