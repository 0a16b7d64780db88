from pathlib import Path

from pydantic import field_validator

from inference.errors import Refused
from inference.textfiles import read_text
from webapp.datasets.models import Version
from webapp.jobs.options import JobOptions, define_option
from webapp.rubrics.lookup import list_judge_choices, list_rubric_choices

MAX_GUIDELINES_LENGTH = 20_000
MAX_GUIDELINES_BYTES = 4 * MAX_GUIDELINES_LENGTH
MAX_RANKINGS = 5000  # in one fit
DEFAULT_JUDGED_RANKINGS = 300


def list_ranking_choices() -> list[tuple[str, str]]:
    ranked = Version.objects.published().filter(pairs__gt=0).defer("statistics")
    return [(str(version), f"{version} ({version.pairs:,} pairs)") for version in ranked]


def read_guidelines(path: Path) -> str:
    if path.stat().st_size > MAX_GUIDELINES_BYTES:
        raise Refused(f"{path} has over {MAX_GUIDELINES_BYTES:,} bytes, which is too long for guidelines.")
    return read_text(path)


class FitOptions(JobOptions):
    name: str = define_option(
        positional=True, label="Rubric", help="A new name, or a rubric whose criteria are kept and weighed again."
    )
    guidelines: str = define_option(
        "", multiline=True, max_length=MAX_GUIDELINES_LENGTH, help="Your rules, each as a sentence or a list item."
    )
    dataset: str = define_option(
        "", label="Rankings", choices=list_ranking_choices, help="People's rankings, with any comments and rewrites."
    )
    judge: str = define_option(
        "",
        refers_to="model",
        choices=list_judge_choices,
        metavar="MODEL",
        help="Drafts questions and answers them. Without a judge, only checks in code and style features are used.",
    )
    limit: int | None = define_option(
        None,
        ge=1,
        le=MAX_RANKINGS,
        advanced=True,
        label="Max rankings",
        metavar="N",
        help=f"A larger dataset is sampled. By default {DEFAULT_JUDGED_RANKINGS} with a judge, else {MAX_RANKINGS:,}.",
    )

    @field_validator("guidelines")
    @classmethod
    def remove_nul(cls, text: str) -> str:
        return text.replace("\0", "")


class AgreementOptions(JobOptions):
    rubric: str = define_option(positional=True, refers_to="rubric", choices=list_rubric_choices)
    dataset: str = define_option(label="Rankings", choices=list_ranking_choices, help="A dataset of people's rankings.")
    judge: str = define_option(
        "",
        refers_to="model",
        choices=list_judge_choices,
        metavar="MODEL",
        help="Answers the rubric's questions. By default, the rubric's own judge.",
    )
    limit: int | None = define_option(
        None, ge=1, advanced=True, label="Max rankings", metavar="N", help="Use a sample. By default, all of them."
    )
