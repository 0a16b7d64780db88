"""The options of this app's jobs."""

from datetime import date
from typing import Any, Literal

from webapp.jobs.options import JobOptions, define_option

FEEDBACK_LABELS = {
    "": "With or without",
    "any": "Rated or corrected",
    "up": "Thumb up",
    "down": "Thumb down",
    "corrected": "Corrected",
    "none": "None",
}


class CompletionFilter(JobOptions):
    """Which stored completions to select."""

    text: str = define_option("", label="Last user message contains", max_length=200)
    feedback: Literal["", "any", "up", "down", "corrected", "none"] = define_option("", choices=FEEDBACK_LABELS)
    model: str = ""
    since: date | None = None
    until: date | None = None


class MetadataFilter(CompletionFilter):
    metadata: dict[str, str] = define_option({}, max_length=16)


class FreezeCompletionsJob(JobOptions):
    name: str
    conditions: MetadataFilter
    test_set: bool = False
    newest: int  # the last row that had been stored when the job was queued


class FineTuningFilesJob(JobOptions):
    model: str = define_option(refers_to="model")
    method: str
    name: str
    training_file: str
    validation_file: str | None = None
    learning_rate_multiplier: float = 1
    options: dict[str, Any]  # hyperparameters, by the names of the `train` command
