"""Scoring a model on a test set against a baseline, for other apps' jobs."""

from collections.abc import Sequence

from evaluation.tasks import BenchmarkSettings
from webapp.accounts.models import User
from webapp.datasets.models import Version
from webapp.evals import actions, planning
from webapp.evals.models import Evaluation
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.serving.targets import Target


def plan_test_run(
    target: Target,
    test_set: Version,
    *,
    rubric: str = "",
    judge: str = "",
    baseline: Target | None = None,
    margin: float = 0.0,
) -> list[Evaluation]:
    """Return the unsaved runs of `baseline`, if there is one, and of `target`. Raises `Refused` if they cannot work."""
    planning.check_expected_answers(test_set, rubric)
    settings = BenchmarkSettings("rubric")
    pairs = [(target, baseline)]
    return planning.plan_comparisons(pairs, settings, margin=margin, version=test_set, rubric=rubric, judge=judge)


def submit_test(planned: list[Evaluation], user: User | None = None, after: Job | None = None) -> Evaluation:
    """Queue `planned` as a job of its own, and return the target's run."""
    return actions.start_evaluations(planned, user=user, after=after)[-1]


def run_test(run: Run, planned: Sequence[Evaluation], key: str = "test") -> Evaluation:
    """Carry out `planned` inside the job of `run`, and return the target's finished run.

    A later attempt continues the runs that are recorded under `key` in the job's state.
    """
    from webapp.evals.jobs import run_evaluations  # It loads lm-eval, which the web process does without.

    state_key = f"{key}_evaluations"
    saved = Evaluation.objects.filter(pk__in=run.state.get(state_key, []))
    if saved.count() < len(planned):
        with run.open_fenced_transaction():
            actions.save_evaluations(planned, run.job)
            run.save(**{state_key: [evaluation.pk for evaluation in planned]})
    evaluations = list(Evaluation.objects.filter(pk__in=run.state[state_key]).order_by("pk"))
    run_evaluations(run, evaluations)
    return Evaluation.objects.get(pk=evaluations[-1].pk)
