"""Sets of benchmarks to run on a model and on its baseline."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from evaluation.tasks import BenchmarkSettings
from inference.errors import Refused
from training.records import Record
from training.samples import has_checkable_answers
from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel
from webapp.evals import data, lineage, planning
from webapp.evals.models import Evaluation
from webapp.evals.options import SUITES, EvaluationJob
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.serving.targets import Target

CHOICES = list(SUITES.items())
HELD_OUT_ITEMS, GENERATED_ITEMS = 1000, 200  # at most, of a held-out split; a validation set is used whole
_CHOICE_TASKS = ("mmlu", "commonsense_qa", "winogrande")
_HUB_SUITES = {
    "quick": [BenchmarkSettings(task, limit=300) for task in _CHOICE_TASKS],
    "full": [BenchmarkSettings(task) for task in (*_CHOICE_TASKS, "gsm8k", "squad_v2", "humaneval")],
}
_Template = tuple[BenchmarkSettings, dict[str, Any]]  # the settings and other fields of a run


def check_suite(suite: str, baseline: LanguageModel | None) -> None:
    """Refuse, before any training, a suite that would have nothing to run against `baseline`."""
    if suite == "repeat" and not Evaluation.objects.current().filter(model=baseline).exists():
        subject = f"{baseline} has" if baseline else "Its parent has"
        raise Refused(f"{subject} been run on no benchmark, so there is nothing to repeat. Choose another suite.")


def submit_after(
    model_name: str,
    user: User | None,
    after: Job | None,
    suite: str = "held-out",
    baseline: str = "",
    margin: float | None = None,
) -> Job:
    """Queue a suite. The model need not exist until the job `after` has ended. The default baseline is its parent."""
    if suite not in SUITES:
        raise Refused(f"There is no suite named {suite[:40]}. Choose {', '.join(SUITES)}.")
    if baseline == model_name:
        raise Refused(f"{model_name} cannot be its own baseline.")
    if baseline:
        check_suite(suite, planning.find_target(baseline).model)
    elif after is None:
        check_suite(suite, catalog.find_model(model_name).parent)
    options = EvaluationJob(model=model_name, suite=suite, baseline=baseline, margin=margin)
    title = f"Compare {model_name} with {baseline or 'its parent'}"
    return jobs.submit("evaluate", title, options, user=user, after=after)


def plan_suite(
    model: LanguageModel, suite: str, baseline_name: str = "", margin: float | None = None
) -> tuple[list[Evaluation], list[str]]:
    """Return unsaved runs of the model and, where it has no valid ones, of the baseline; and what was left out."""
    target = Target.from_model(model)
    chosen = planning.choose_baseline(target, baseline_name, margin)
    baseline = chosen or (Target.from_model(model.parent) if model.parent else None)
    existing = list(baseline.model.evaluations.current()) if baseline else []
    planned: list[Evaluation] = []
    skipped: list[str] = []
    for template in existing[::-1] if suite == "repeat" else _iter_suite_runs(target, suite, skipped):
        try:
            evaluation = planning.copy_evaluation(template, target)
            if _find_equivalent(evaluation, planned):
                continue
            if baseline:
                required = planning.copy_evaluation(evaluation, baseline)
                reusable = _find_equivalent(
                    required, [run for run in existing if not (run.is_outdated or run.is_stale)]
                )
                planned += [] if reusable else [required]
                if chosen:
                    planning.set_baseline(evaluation, reusable or required, margin or 0.0)
            planned.append(evaluation)
        except Refused as error:
            skipped.append(str(error))
    return planned, list(dict.fromkeys(skipped))


def _find_equivalent(evaluation: Evaluation, runs: list[Evaluation]) -> Evaluation | None:
    names = ("target_name", *planning.CONFIGURATION_FIELDS)
    return next((run for run in runs if all(getattr(run, name) == getattr(evaluation, name) for name in names)), None)


def _iter_suite_runs(target: Target, suite: str, skipped: list[str]) -> Iterator[Evaluation]:
    templates: list[_Template] = [(settings, {"data_name": "the hub"}) for settings in _HUB_SUITES.get(suite, ())]
    if suite == "held-out":
        yield from _list_verdict_runs(target.model)
        for fields in lineage.list_held_out_data(target.model):
            records = data.read_dataset(fields["version"], fields["held_out"], fields.get("selection"))
            if records:
                templates += _choose_held_out_tasks(target.model, fields, records)
            else:
                skipped.append(f"{fields['version']} has no held-out records.")
    for settings, fields in templates:
        try:
            yield planning.plan_evaluation(target, settings, **fields)
        except Refused as error:
            skipped.append(str(error))


def _list_verdict_runs(model: LanguageModel) -> list[Evaluation]:
    """Return the run that gave the verdict of the model's training job, if it had a test set or a rubric."""
    return list(model.evaluations.filter(job=model.job_id or 0, finished__isnull=False)[:1])


def _choose_held_out_tasks(model: LanguageModel, fields: dict[str, Any], records: list[Record]) -> list[_Template]:
    is_split = fields["held_out"] < 1
    scored_limit, generated_limit = (HELD_OUT_ITEMS, GENERATED_ITEMS) if is_split else (None, None)
    templates: list[_Template] = []
    if any(any(record.pairs()) for record in records):
        templates.append((BenchmarkSettings("preferences", limit=scored_limit), fields))
    elif any(record.responses for record in records):
        templates.append((BenchmarkSettings("bits_per_byte", limit=scored_limit), fields))
    if not (model.is_generative and records[0].context):
        return templates
    if has_checkable_answers(list(islice(records, GENERATED_ITEMS))):
        settings = BenchmarkSettings("rubric", limit=generated_limit)
        templates.append((settings, fields | {"rubric": planning.DEFAULT_RUBRIC}))
    elif not templates or "selection" in fields:
        templates.append((BenchmarkSettings("well_formed", limit=generated_limit), fields))
    return templates
