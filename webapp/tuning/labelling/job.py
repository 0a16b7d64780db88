"""The labelling job, and a teacher's answers for distillation, which are saved and frozen in the same way."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from django.utils.module_loading import import_string

from inference.errors import Refused
from inference.protocol import Sampling
from training.records import Record
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets import versions
from webapp.datasets.models import Labels, Version
from webapp.jobs.run import Run
from webapp.rubrics.scoring import build_judge
from webapp.serving import routing
from webapp.serving.targets import Target
from webapp.tuning import actions
from webapp.tuning.labelling import get_project_source
from webapp.tuning.labelling.answers import generate_answers
from webapp.tuning.labelling.labellers import Labeller, PairwiseLabeller, RewardLabeller, replace_responses
from webapp.tuning.labelling.options import LabelJob
from webapp.tuning.labelling.sources import DatasetSource, Source
from webapp.tuning.recipe import Recipe, find_versions

_UNRANKED = "too long or filtered, could not be scored, or had answers that were empty, all alike or undecided"
_UNANSWERED = "too long or filtered, or had an empty answer"


def run_labelling(run: Run) -> dict[str, Any]:
    options = run.get_options(LabelJob)
    source: Source = (
        DatasetSource(run, find_versions([options.version]))
        if options.version
        else import_string(get_project_source())(run, options)
    )
    _label_pending(run, source, partial(_rank_batch, run, options, source))
    if not options.name:
        return source.summarize(None)
    sources = source.describe()
    if options.model:
        sources.append(f"Answers sampled from {routing.resolve_for_job(run, options.model).reference}")
    sources.append(f"Ranked by {options.reward}")
    filters = ["Only the pairs that the judge decided alike in both orders"] if options.pairwise else []
    version, left_out = _freeze(
        run, options.name, source, lambda record: any(record.pairs()), _UNRANKED, sources, filters
    )
    return source.summarize(version) | {"records": version.records, "pairs": version.pairs, "left_out": left_out}


def generate_teacher_dataset(run: Run, recipe: Recipe, teacher: LanguageModel) -> Version:
    """Freeze the teacher's answer to each prompt of the recipe's datasets."""
    sampling = Sampling(temperature=0, max_tokens=recipe.settings.max_new_tokens)

    def answer_batch(batch: Sequence[Record]) -> list[Record | None]:
        answered = generate_answers(batch, Target.from_model(teacher), sampling, 1, f"job:{run.job.pk}")
        return [replace_responses(record, record.responses, {}) for record in answered]

    source = DatasetSource(run, recipe.versions)
    _label_pending(run, source, answer_batch)
    name, sources = actions.get_teacher_dataset_name(recipe), [*source.describe(), f"Answers written by {teacher}"]
    return _freeze(run, name, source, lambda record: bool(record.responses), _UNANSWERED, sources, [])[0]


def _label_pending(run: Run, source: Source, label_batch: Labeller) -> None:
    for batch in source.iter_pending_batches():
        run.report_progress(source.done, source.total, f"Labelling: {source.done:,} of {source.total:,} prompts")
        source.save_batch(batch, label_batch(batch))


def _rank_batch(run: Run, options: LabelJob, source: Source, batch: Sequence[Record]) -> list[Record | None]:
    """Models are resolved for each batch, since the signed addresses in a spec do not last."""
    owner, reward = f"job:{run.job.pk}", options.reward
    model = reward.find(partial(catalog.find_for_job, run))
    labeller: Labeller
    if options.pairwise and model:
        labeller = PairwiseLabeller(build_judge(model, owner=owner, guidelines=source.guidelines), source.questions)
    else:
        labeller = RewardLabeller(reward.build(model, owner))
    scorable_ids = {id(record) for record in reward.filter_scorable(list(batch), allow_none=True)}
    records = {index: record for index, record in enumerate(batch) if id(record) in scorable_ids}
    if options.model:
        records = dict(zip(records, _sample_answers(run, options, list(records.values())), strict=True))
    records = {index: record for index, record in records.items() if len(record.responses) > 1 or source.questions}
    labelled = dict(zip(records, labeller(list(records.values())), strict=True))
    return [labelled.get(index) for index in range(len(batch))]


def _sample_answers(run: Run, options: LabelJob, records: list[Record]) -> Iterator[Record]:
    target = routing.resolve_for_job(run, options.model)
    sampling = Sampling(temperature=1.0, max_tokens=options.max_new_tokens)
    if target.model.kind != Kind.ENDPOINT:  # Some providers refuse top_p beside a temperature.
        sampling = sampling.model_copy(update={"top_p": 0.95})
    return generate_answers(records, target, sampling, options.samples, f"job:{run.job.pk}")


def _freeze(
    run: Run,
    name: str,
    source: Source,
    is_usable: Callable[[Record], bool],
    reasons: str,
    sources: list[str],
    filters: list[str],
) -> tuple[Version, int]:
    """Return the new version and how many records it leaves out, for the `reasons` that the log states."""
    left_out = 0

    def iter_usable() -> Iterator[Record]:
        nonlocal left_out
        has_records = False
        for record in source.iter_labelled():
            if record and is_usable(record):
                has_records = True
                yield record
            else:
                left_out += 1
        if not has_records:
            raise Refused(f"No prompt gave a record: they were {reasons}.")

    user = run.job.user
    version = versions.freeze(name, iter_usable(), sources=sources, filters=filters, labels=Labels.MODEL, user=user)
    explanation = f" {left_out:,} prompts were {reasons}." if left_out else ""
    run.log(f"Froze {version.records:,} model-labelled records as {version}.{explanation}")
    return version, left_out
