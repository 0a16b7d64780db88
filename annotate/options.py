"""The options of this app's jobs: as they are requested, and as they are stored."""

from typing import Any, Literal

from annotate import sampling
from annotate.actions import DEFAULT_COUNT, DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE, MAX_TOKENS
from annotate.content import MAX_RESPONSES
from annotate.models import MAX_OVERLAP, Project
from annotate.results import Selection
from webapp.jobs.options import JobOptions, define_option

ResponseUse = Literal["auto", "keep", "extend", "replace", "gold"]
RESPONSE_USES = {
    "auto": "Show them; add sampled ones to a lone response",
    "keep": "Show them as they are",
    "extend": "Show them among sampled ones",
    "replace": "Leave them out and sample new ones",
    "gold": "Make gold tasks, with its ranking as the right answer",
}
RECORD_KINDS = {
    "preferences": "Preferences, for DPO and reward models: rankings, with rewrites on top",
    "instructions": "Instructions, for SFT: rewrites and approved answers",
}


class TasksOptions(JobOptions):
    responses: ResponseUse = define_option("auto", label="Responses that it already holds", choices=RESPONSE_USES)
    models: list[str] = define_option([], flag="--model", metavar="MODEL", help="Samples the responses.")
    count: int = define_option(
        DEFAULT_COUNT, ge=1, le=MAX_RESPONSES, label="Responses per prompt", help="Shared among the models."
    )
    temperatures: list[float] = define_option(
        [DEFAULT_TEMPERATURE], flag="--temperature", metavar="T", help=f"{DEFAULT_TEMPERATURE} by default."
    )
    max_tokens: int = define_option(DEFAULT_MAX_TOKENS, ge=1, le=MAX_TOKENS, label="Max new tokens")
    greedy: bool = define_option(False, label="Make each model's first response greedy")

    def to_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of `actions.add_tasks`."""
        samplers = sampling.plan_samplers(self.models, self.count, self.temperatures, self.greedy)
        return {"responses": self.responses, "samplers": samplers, "max_tokens": self.max_tokens}


class FreezeOptions(JobOptions):
    name: str = define_option(label="Dataset name", help="An existing name gets its next version.")
    kind: Literal["preferences", "instructions"] | None = define_option(None, choices=RECORD_KINDS)
    winners: bool = define_option(False, label="For instructions, also take each ranking's winner")
    min_margin: int = define_option(
        1,
        ge=1,
        le=MAX_OVERLAP,
        label="Minimum margin",
        help="How many more votes a pair's winner needs than the loser, and than a tie.",
    )
    in_review: bool = define_option(
        True, label="Include tasks that wait for review", help="Their disputed pairs are left out either way."
    )
    unfinished: bool = define_option(False, label="Include tasks that have only some of their answers")
    where: str = define_option(
        "",
        metavar="EXPRESSION",
        label="Only learn from responses where",
        help="A condition on the criteria. A response that fails it wins no pair, and is no example.",
    )
    test_set: bool = define_option(False, label="Test set: scored whole, never trained on")

    def to_selection(self, project: Project) -> Selection:
        return Selection(self.kind or Selection.get_default_kind(project), **self.model_dump(exclude={"name", "kind"}))


class JudgeOptions(JobOptions):
    model: str = define_option(label="Judge")
    dataset: str = define_option(
        "", label="Dataset for its rankings", help="Also ranks the unanswered tasks, into this model-labelled dataset."
    )


class ProjectJob(JobOptions):
    project: int


class AddTasksJob(ProjectJob):
    """Exactly one of `prompts`, `file`, `version` and `tasks` is set."""

    source: int
    responses: ResponseUse
    models: list[str] = define_option([], refers_to="model")
    prompts: list[str] | None = None
    file: str | None = None  # a storage key
    version: int | None = None
    tasks: list[int] | None = None


class FreezeJob(ProjectJob):
    name: str
    selection: Selection


class ImproveJob(ProjectJob):
    models: list[str] = define_option(refers_to="model")  # the one model to improve
