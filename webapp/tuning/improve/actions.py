"""Starting Improve."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

from inference.errors import NotFound, Refused, Unsupported
from training.improve import MIN_RANKINGS
from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.datasets import test_sets, versions
from webapp.datasets.models import DatasetKind, Version
from webapp.evals.post_training import check_verdict_options
from webapp.generation.actions import TEACHER_KINDS
from webapp.jobs.models import Job
from webapp.rubrics.lookup import find_judge, resolve_judge, resolve_rubric
from webapp.tuning import actions, planning
from webapp.tuning.improve.options import ImproveOptions, ImproveSources
from webapp.tuning.recipe import Recipe
from webapp.tuning.rewards import RewardChoice

MAX_SAMPLED_RECORDS = 200


def can_improve(model: LanguageModel) -> bool:
    return model.kind == Kind.CAUSAL and model.is_ready and not model.archived


def build_recipe(options: ImproveOptions) -> Recipe:
    """Refuse options that Improve cannot run with. Without a name, the new model is named after its first ancestor."""
    model = catalog.find_model(options.model)
    datasets = [versions.find(reference) for reference in options.datasets]
    if options.earlier:
        names = {version.name for version in datasets}
        datasets += [version for version in list_rankings(list_rounds(model)) if version.name not in names]
    if not (options.rubric or options.guidelines.strip()):
        _check_rankings(datasets)
    if options.prompts:
        datasets.append(prompts := versions.find(options.prompts))
        if prompts.pairs:
            raise Refused(f"{prompts} holds rankings of its own, which would be learned too. Give it as --dataset.")
    if not datasets:
        raise Refused("Improve needs prompts to apply the rules to. Give --prompts or --dataset.")
    name = options.name or choose_next_name(model)
    recipe = actions.build_recipe("improve", name, model.name, datasets, seed=options.seed)
    actions.check(recipe)
    return replace(recipe, improve=_resolve_sources(options, recipe.versions))


def submit(options: ImproveOptions, user: User | None = None) -> Job:
    return actions.start(build_recipe(options), user)[0]


def start(
    model: LanguageModel,
    version: Version | None = None,
    *,
    prompts: Version | None = None,
    user: User | None = None,
    **options: Any,
) -> Job:
    """As `submit`, for a caller that has the model and the datasets. `options` are those of `ImproveOptions`."""
    datasets = {"datasets": [str(version)] if version else [], "prompts": str(prompts) if prompts else None}
    return submit(ImproveOptions.parse(options | datasets | {"model": model.name}), user)


def needs_fit(sources: ImproveSources, datasets: Sequence[Version]) -> bool:
    """Return whether the job first fits a rubric: to guidelines, or to feedback that a judge can read."""
    return bool(sources.guidelines.strip() or (sources.judge and any(version.pairs for version in datasets)))


def derive_name(model_name: str, suffix: str) -> str:
    """Return the name of a dataset or rubric that the job for `model_name` makes."""
    return f"{re.sub(r'[:+/]', '-', model_name)[:80]}-{suffix}"


def list_generated_version_ids(job: Job) -> list[int]:
    """Return the ids of the datasets that an Improve job has made so far."""
    return [*job.state.get("generated_prompts", ()), *job.state.get("demonstrations", ())]


def find_rubric_url(reference: str) -> str:
    """Return the page of a job's rubric, or "" if it is built in or has been deleted."""
    try:
        return resolve_rubric(reference).url if reference else ""
    except NotFound:
        return ""


def _check_rankings(datasets: Sequence[Version]) -> None:
    """Refuse datasets that Improve cannot learn from without rules."""
    if not datasets:
        raise Refused("Improve needs rankings (--dataset), or rules (--rubric or --guidelines) and prompts.")
    for version in datasets:
        if version.kind != DatasetKind.PREFERENCES or not version.pairs:
            raise Refused(f"{version} prefers no answer to another, and without rules Improve learns from rankings.")
    if (total := sum(version.records for version in datasets)) < MIN_RANKINGS:
        raise Refused(f"Improve needs at least {MIN_RANKINGS} rankings, and there are {total}. About 40 do well.")


def _resolve_sources(options: ImproveOptions, datasets: Sequence[Version]) -> ImproveSources:
    """Pin the rubric's version and choose the judge: the one named, else the rubric's, else the teacher."""
    if options.teacher and catalog.find_model(options.teacher).kind not in TEACHER_KINDS:
        raise Unsupported(f"{options.teacher} cannot follow an instruction, so it cannot be a teacher.")
    rubric_reference, judge = "", options.judge
    if options.rubric:
        resolved = resolve_rubric(options.rubric)
        rubric_reference, judge = resolved.reference, judge or resolved.default_judge
        judge = judge or (options.teacher if resolved.rubric.needs_judge else "")
        resolve_judge(resolved, judge)
        RewardChoice("rubric", rubric_reference).filter_scorable(planning.sample_records(datasets))
    if options.guidelines.strip():
        judge = judge or options.teacher
    if judge:
        find_judge(judge)
    test_set = str(test_sets.find_test_set(options.test_set)) if options.test_set else ""
    sources = options.to_sources(rubric=rubric_reference, judge=judge, test_set=test_set)
    # The rubric of a fit does not exist yet. The one that stands in for it passes every check.
    check_verdict_options(sources.model_copy(update={"rubric": "json"}) if options.guidelines.strip() else sources)
    return sources


def list_rounds(model: LanguageModel) -> list[LanguageModel]:
    """The models in its lineage that Improve made, oldest first."""
    return [stage for stage in reversed(model.get_lineage()) if stage.method == "improve"]


def list_rankings(stages: Sequence[LanguageModel]) -> list[Version]:
    """What these rounds learned from. A later version of a dataset holds the rankings of the earlier ones."""
    used = [version for stage in stages for version in stage.versions.all() if version.pairs]
    return list({version.name: version for version in sorted(used, key=lambda version: version.pk)}.values())


def choose_next_name(model: LanguageModel) -> str:
    stages = list_rounds(model)
    first = (stages[0].parent if stages else None) or model
    stem = f"{first.name[:80]}-improved"
    used_names = set(LanguageModel.objects.filter(name__startswith=stem).values_list("name", flat=True))
    used_names |= set(Job.objects.filter(kind="train", status__in=Job.ACTIVE).values_list("params__name", flat=True))
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name not in used_names)


def infer_model(version: Version) -> LanguageModel | None:
    """The model that wrote most of the ranked answers, or else the default one."""
    records = islice(versions.read(version), MAX_SAMPLED_RECORDS)
    writers = Counter(response.model for record in records for response in record.responses)
    models_by_name = LanguageModel.objects.in_bulk(list(writers), field_name="name")
    candidates = [*(models_by_name.get(name) for name, _ in writers.most_common()), catalog.get_default_model()]
    return next((model for model in candidates if model and can_improve(model)), None)
