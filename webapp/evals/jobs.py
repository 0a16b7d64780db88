"""The benchmark job, which runs its evaluations in turn."""

from collections.abc import Sequence
from typing import Any

from inference.errors import Refused, TransientError
from webapp.catalog import actions as catalog
from webapp.evals import actions, comparison, exports, suites
from webapp.evals.models import Evaluation
from webapp.evals.options import EvaluationJob
from webapp.evals.runner import EvaluationRunner
from webapp.jobs.run import Run


def run_evaluation_job(run: Run) -> dict[str, Any]:
    options = run.get_options(EvaluationJob)
    if options.suite and not run.state.get("planned"):
        _plan_suite(run, options)
    evaluations = run.job.evaluations.order_by("pk").select_related("model")
    run_evaluations(run, list(evaluations.all()))
    return {"evaluations": [exports.serialize_score(evaluation) for evaluation in evaluations.all()]}


def run_evaluations(run: Run, evaluations: Sequence[Evaluation]) -> None:
    """Finish the saved `evaluations`. A refusal does not stop the others, and is raised at the end."""
    has_judged_runs = any(evaluation.judge for evaluation in evaluations)
    problems: list[str] = []
    for index, evaluation in enumerate(evaluations):
        try:
            if not evaluation.finished:
                EvaluationRunner(run, evaluation, index, len(evaluations)).finish()
            if not (problems and evaluation.has_chosen_baseline and not _has_finished_baseline(evaluation)):
                comparison.record_comparisons(evaluation)
        except TransientError:
            raise
        except Refused as error:
            with run.open_fenced_transaction():
                Evaluation.objects.filter(pk=evaluation.pk).update(error=str(error))
            # The check of a judge is an extra, and the runs that it scored stand without it.
            if not (has_judged_runs and evaluation.task.name == "agreement"):
                problems.append(str(error))
    if problems:
        raise Refused(" ".join(dict.fromkeys(problems)))


def _has_finished_baseline(evaluation: Evaluation) -> bool:
    return Evaluation.objects.filter(pk=evaluation.baseline_id or 0, finished__isnull=False).exists()


def _plan_suite(run: Run, options: EvaluationJob) -> None:
    model = catalog.find_for_job(run, options.model)
    planned, skipped = suites.plan_suite(model, options.suite, options.baseline, options.margin)
    if not planned:
        raise Refused(" ".join(["This suite has nothing to run.", *skipped]))
    with run.open_fenced_transaction():
        actions.save_evaluations(planned, run.job)
        for reason in skipped:
            run.log(f"Left out: {reason}")
        run.save(planned=True)
