"""Improve's options, from which its form, command and API call are made."""

from typing import Any

from webapp.evals.options import VerdictOptions
from webapp.jobs.options import define_option
from webapp.rubrics.lookup import list_judge_choices, list_rubric_choices
from webapp.rubrics.options import MAX_GUIDELINES_LENGTH


class ImproveSources(VerdictOptions):
    """What a job learns from beside its datasets, and what judges the result. The job stores this."""

    rubric: str = define_option(
        "",
        label="Rubric",
        help="The rules to learn.",
        metavar="RUBRIC",
        choices=list_rubric_choices,
        refers_to="rubric",
    )
    guidelines: str = define_option(
        "",
        label="Guidelines",
        help="Rules in your own words, each as a sentence. A rubric is drafted from them.",
        multiline=True,
        max_length=MAX_GUIDELINES_LENGTH,
    )
    teacher: str = define_option(
        "",
        label="Teacher",
        help="Writes replies that follow the rules. By default, the model itself does.",
        metavar="MODEL",
        choices=list_judge_choices,
        refers_to="model",
    )
    judge: str = define_option(
        "",
        label="Judge",
        help="Answers the rubric's questions, and reads comments and rewrites. Default: the rubric's or the teacher.",
        metavar="MODEL",
        choices=list_judge_choices,
        refers_to="model",
    )


class ImproveOptions(ImproveSources):
    """The options of the `improve` command, with underscores."""

    model: str = define_option(label="Model to improve", help="A catalog model with its original weights.")
    datasets: list[str] = define_option(
        [],
        flag="--dataset",
        aliases=("datasets", "dataset"),
        metavar="DATASET",
        help="Rankings, with their comments and rewrites. With rules, corrected answers too.",
    )
    prompts: str | None = define_option(None, label="Prompts", metavar="DATASET", help="Further prompts for rollouts.")
    name: str = define_option(
        "", label="Name of the new model", help="By default MODEL-improved.", max_length=96, advanced=True
    )
    earlier: bool = define_option(
        False,
        label="Include earlier rounds",
        help="Also learn from the rankings of the rounds that made the model.",
        advanced=True,
    )
    seed: int = define_option(0, label="Seed", help="For the order of prompts, and for sampling.", advanced=True)

    def to_sources(self, **overrides: Any) -> ImproveSources:
        return ImproveSources(**self.model_dump(include=set(ImproveSources.model_fields)) | overrides)
