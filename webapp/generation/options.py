from typing import Self

from pydantic import model_validator

from webapp.catalog.models import LanguageModel
from webapp.datasets.models import Version
from webapp.documents.actions import list_collection_choices
from webapp.jobs.options import JobOptions, define_option
from webapp.rubrics.lookup import list_judge_choices, list_rubric_choices
from webapp.serving import routing

PREVIEW_COUNT = 5
MAX_COUNT = 100_000
MAX_TEXT_LENGTH = 20_000


def list_teacher_choices() -> list[tuple[str, str]]:
    models = LanguageModel.objects.visible_to(None).ready().filter_judges()
    names = [model.name for model in models] + [deployment.name for deployment in routing.list_deployments(None)]
    return [(name, name) for name in names]


def list_example_choices() -> list[tuple[str, str]]:
    versions = Version.objects.published().trainable().only("name", "number")
    return [(str(version), str(version)) for version in versions]


class GenerateOptions(JobOptions):
    name: str = define_option(positional=True, label="Dataset name")
    teacher: str = define_option(
        refers_to="model", choices=list_teacher_choices, metavar="MODEL", help="The chat model that writes the records."
    )
    count: int = define_option(ge=1, le=MAX_COUNT, metavar="N", label="Number of records")
    description: str = define_option(
        "",
        multiline=True,
        max_length=MAX_TEXT_LENGTH,
        metavar="TEXT",
        label="Task description",
        help="What users ask the assistant, and how it should answer.",
    )
    collection: str = define_option(
        "", choices=list_collection_choices, metavar="NAME", help="Write questions about these documents."
    )
    examples: str = define_option(
        "",
        flag="--from",
        aliases=("examples", "from"),
        choices=list_example_choices,
        metavar="DATASET",
        label="Example records",
        help="A dataset of few-shot examples for the teacher.",
    )
    rubric: str = define_option(
        "", refers_to="rubric", choices=list_rubric_choices, metavar="NAME", help="Keep only the answers that pass it."
    )
    judge: str = define_option(
        "",
        refers_to="model",
        choices=list_judge_choices,
        metavar="MODEL",
        advanced=True,
        help="For the rubric's questions. By default, the rubric's own judge.",
    )
    prompts_only: bool = define_option(False, help="Write no answers.")
    system_prompt: str = define_option(
        "", multiline=True, max_length=MAX_TEXT_LENGTH, metavar="TEXT", advanced=True, help="Stored with each record."
    )
    unanswerable: float = define_option(
        0.1,
        ge=0,
        le=0.5,
        metavar="SHARE",
        advanced=True,
        label="Share of unanswerable questions",
        help="With a collection, the share of attempts at a question that it does not answer.",
    )
    no_answer_reply: str = define_option(
        "The documents do not answer that.",
        min_length=1,
        max_length=MAX_TEXT_LENGTH,
        metavar="TEXT",
        advanced=True,
        label="Reply to unanswerable questions",
    )
    max_tokens: int = define_option(
        1024, ge=1, le=32_768, metavar="N", advanced=True, label="Max new tokens of an answer"
    )
    seed: int = define_option(0, ge=0, metavar="N", advanced=True)
    preview: bool = define_option(False, help="Write five records, estimate the whole job's tokens, and save nothing.")

    @model_validator(mode="after")
    def check_combination(self) -> Self:
        if not (self.description.strip() or self.collection or self.examples):
            raise ValueError("Give the teacher something to start from: --description, --collection or --from")
        if self.rubric and self.prompts_only:
            raise ValueError("--rubric scores answers, so it cannot be combined with --prompts-only")
        return self
