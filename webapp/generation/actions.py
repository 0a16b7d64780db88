"""Starting data generation, for pages, commands, the API and other jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from inference.errors import Refused, Unsupported
from training.records import Record
from webapp.accounts.models import User
from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets import test_sets, versions
from webapp.datasets.models import Labels
from webapp.documents.actions import find_collection
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.rubrics.lookup import resolve_judge, resolve_rubric
from webapp.serving import routing
from webapp.serving.targets import Target

if TYPE_CHECKING:
    from webapp.generation.options import GenerateOptions

JOB_KIND = "dataset-generate"
TEACHER_KINDS = (Kind.CAUSAL, Kind.GGUF, Kind.ENDPOINT)


def start_generation(options: "GenerateOptions", user: User | None = None) -> Job:
    """Queue the job, with the examples and the rubric pinned to their current versions."""
    versions.check_name(options.name)
    versions.check_labels(options.name, Labels.MODEL)
    _check_teacher(routing.resolve(options.teacher).model)
    if options.collection and not find_collection(options.collection).passage_count:
        raise Refused(f"The collection {options.collection} has no passages. Import files into it first.")
    pinned = {}
    if options.examples:
        examples = versions.find(options.examples)
        test_sets.require_trainable(examples)
        pinned["examples"] = str(examples)
    if options.rubric:
        rubric = resolve_rubric(options.rubric)
        if not rubric.rubric.has_pass_criteria:
            raise Refused(f"The rubric {rubric} has no criterion that an answer can fail, so it filters nothing.")
        judge = resolve_judge(rubric, options.judge)
        pinned |= {"rubric": rubric.reference, "judge": judge.name if judge else ""}
    title = f"{'Preview' if options.preview else 'Generate'} {options.name}"
    return jobs.submit(JOB_KIND, title, options.model_copy(update=pinned), user=user)


def generate_prompts(
    run: Run, *, teacher: LanguageModel, count: int, examples: Sequence[Record] = (), description: str = ""
) -> list[Record]:
    """Return up to `count` new prompts like `examples` or for the task in `description`. It resumes with `run`."""
    from webapp.generation.options import GenerateOptions
    from webapp.generation.pipeline import GenerationPipeline
    from webapp.generation.sources import TopicSource
    from webapp.generation.teacher import Teacher

    _check_teacher(teacher)
    if not (examples or description):
        raise Refused("Generating prompts needs example prompts or a description of the task.")
    # The examples are given as records, so there is no dataset name for the options to validate.
    options = GenerateOptions.model_construct(
        name="", teacher=teacher.name, count=count, description=description, prompts_only=True
    )
    source = TopicSource(options, Teacher(Target.from_model(teacher), f"job:{run.job.pk}"), examples)
    return GenerationPipeline(run, source, examples).generate(count)


def _check_teacher(model: LanguageModel) -> None:
    if model.kind not in TEACHER_KINDS:
        raise Unsupported(f"{model} cannot follow an instruction, so it cannot be a teacher.")
