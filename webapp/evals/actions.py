"""Starting, repeating and deleting benchmark runs, for pages, commands and the API."""

from collections.abc import Iterable
from typing import IO, Any

from django.core.files import File
from django.db import transaction

from evaluation import tasks
from inference.errors import Refused
from webapp.accounts.models import User
from webapp.datasets.models import Judgment
from webapp.evals import comparison, data, planning
from webapp.evals.models import Evaluation
from webapp.evals.options import EvaluationJob
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.serving.targets import Target

AGREEMENT_ITEMS = 200


def start_evaluations(
    planned: list[Evaluation],
    contents: Iterable[tuple[str, IO[bytes] | File]] = (),
    user: User | None = None,
    after: Job | None = None,
) -> list[Evaluation]:
    """Store the named files in `contents`, and queue one job for all the `planned` runs."""
    stored = data.store_files(contents)
    for evaluation in planned:
        evaluation.stored = stored or evaluation.stored
    first = planned[0]
    title = f"{first.label}: {', '.join(evaluation.target_name for evaluation in planned)}"
    names = [*(evaluation.model.name for evaluation in planned), *filter(None, (first.judge, first.rival))]
    runs = planned + _plan_judge_check(first.judge)
    with transaction.atomic():
        job = jobs.submit("evaluate", title, EvaluationJob(models=names, rubric=first.rubric), user=user, after=after)
        save_evaluations(runs, job)
    return planned


def save_evaluations(planned: Iterable[Evaluation], job: Job) -> None:
    for evaluation in planned:
        evaluation.job = job
        evaluation.save()


def rerun_evaluation(evaluation: Evaluation, target: Target, user: User | None = None, **changes: Any) -> Evaluation:
    """Run `target` on the same items, with the same settings but for `changes`. The same model keeps its baseline."""
    rerun = planning.copy_evaluation(evaluation, target, **changes)
    is_same = rerun.target_name == evaluation.target_name and not changes
    if is_same and evaluation.has_chosen_baseline and evaluation.baseline:
        planning.set_baseline(rerun, evaluation.baseline, evaluation.margin)
    return start_evaluations([rerun], user=user)[0]


def find_judge_agreement(judge: str) -> Evaluation | None:
    """Return the latest measurement of how often the model called `judge` agrees with annotators."""
    return Evaluation.objects.current().filter(model__name=judge, settings__task="agreement").first() if judge else None


def find_choices_only_counterpart(evaluation: Evaluation) -> Evaluation | None:
    """Return the same model's run with the question hidden, or for such a run, with it shown."""
    expected_settings = evaluation.settings | {"choices_only": not evaluation.settings["choices_only"]}
    runs = Evaluation.objects.current().filter(model=evaluation.model_id, data_hash=evaluation.data_hash)
    return next((run for run in runs if run.settings == expected_settings), None)


def delete_evaluation(evaluation: Evaluation) -> None:
    if evaluation.job.active:
        raise Refused("This run's job is still active. Cancel it first.")
    if Evaluation.objects.filter(baseline=evaluation, has_chosen_baseline=True, job__status__in=Job.ACTIVE).exists():
        raise Refused("This run is the baseline of a job that is still active.")
    evaluation.delete()
    comparison.refresh_comparisons(evaluation.model, evaluation.benchmark)


def _plan_judge_check(judge: str) -> list[Evaluation]:
    """Return a run that measures `judge` against annotators' rankings, if there are any and it has none yet."""
    if not judge or not Judgment.objects.exists() or find_judge_agreement(judge):
        return []
    settings = tasks.BenchmarkSettings("agreement", limit=AGREEMENT_ITEMS)
    data_name = planning.describe_default_source(tasks.find_task("agreement"))
    return [planning.plan_evaluation(planning.find_target(judge), settings, data_name=data_name)]
