"""The gate: a revision gets traffic only if it is within the margin of the live one on the deployment's test set."""

from dataclasses import asdict, dataclass
from typing import Any

from inference.errors import NotFound, Refused
from webapp.catalog import revisions
from webapp.catalog.models import Deployment, Revision
from webapp.datasets import test_sets
from webapp.deployments.options import GateOptions
from webapp.evals import exports, test_runs
from webapp.evals.models import Evaluation
from webapp.jobs.run import Run
from webapp.rubrics.lookup import resolve_judge, resolve_rubric
from webapp.serving.targets import Target


@dataclass(frozen=True)
class GateResult:
    """Stored in `Revision.gate`."""

    passed: bool
    explanation: str
    conditions: dict[str, Any]  # under which the result holds
    evaluation_id: int | None = None
    forced: bool = False


def check_settings(deployment: Deployment) -> None:
    if deployment.test_set:
        test_sets.find_test_set(deployment.test_set)
    if deployment.rubric:
        resolve_judge(resolve_rubric(deployment.rubric), deployment.judge)


def is_required(revision: Revision, *, force: bool, traffic: float) -> bool:
    """Whether a job must run before `revision` gets `traffic`.

    Lowering a candidate's share never waits, and a candidate that was forced is not tested again.
    """
    deployment = revision.deployment
    if revision == deployment.candidate and deployment.has_rollout and traffic <= deployment.traffic:
        return False
    force = force or (revision == deployment.candidate and bool(revision.gate.get("forced")))
    return revision.needs_calibration or (not force and _needs_test(revision) and not _has_passed(revision))


def check_revision(revision: Revision, *, force: bool) -> None:
    """Refuse now what would fail in the job."""
    if revision.needs_calibration:
        check_settings(revision.deployment)
    elif not force:
        _plan_test(revision)


def run_gate(run: Run) -> dict[str, Any]:
    """The job: calibrate and test a revision, and give it its traffic if it passes."""
    options = run.get_options(GateOptions)
    revision = Revision.objects.filter(pk=options.revision_id).first()
    if revision is None:
        raise NotFound("The deployment has been deleted.")
    deployment = revision.deployment
    if not run.state.get("released"):
        result = evaluate_revision(run, revision, force=options.force)
        if result and not result.passed:
            raise Refused(f"{revision} is refused. {result.explanation} An admin can override this with --force.")
        with run.open_fenced_transaction(), revisions.lock_deployment(deployment):
            if deployment.live_id != options.live_id:
                raise Refused(f"{deployment} was changed while {revision} was being tested. Try it again.")
            release_revision(deployment, revision, traffic=options.traffic, shadow=options.shadow, force=options.force)
            run.save(released=True)
    return {"deployment": deployment.name, "revision": revision.number}


def evaluate_revision(run: Run, revision: Revision, *, force: bool = False) -> GateResult | None:
    """Calibrate `revision` if it needs that, and compare it with the live one. None: there is nothing to compare."""
    if revision.needs_calibration:
        from webapp.deployments.calibration import calibrate_revision  # It loads lm-eval.

        calibrate_revision(run, revision)
    if force or not _needs_test(revision):
        return None
    conditions = _get_conditions(revision)
    evaluation = test_runs.run_test(run, _plan_test(revision))
    passed, explanation = _judge_evaluation(evaluation)
    result = GateResult(passed, explanation, conditions, evaluation.pk)
    revision.gate = asdict(result)
    with run.open_fenced_transaction():
        revision.save(update_fields=["gate"])
    return result


def release_revision(deployment: Deployment, revision: Revision, *, traffic: float, shadow: bool, force: bool) -> None:
    """Give `revision` its traffic. Call it inside `revisions.lock_deployment`."""
    if revision.problem:
        raise Refused(f"{revision} cannot answer: {revision.problem}.")
    if force and deployment.test_set and deployment.live and not revision.gate.get("passed"):
        untested = GateResult(False, "It was not tested.", {})
        revision.gate = asdict(untested) | revision.gate | {"forced": True}
        revision.save(update_fields=["gate"])
    if traffic == 1:
        revisions.activate(deployment, revision)
    else:
        revisions.set_candidate(deployment, revision, traffic=traffic, shadow=shadow)


def inherit_result(revision: Revision, base: Revision) -> None:
    """Spare `revision` a test that `base`, which gives the same answers, has passed."""
    if base.gate.get("passed") and not base.activated and _has_same_answers(revision, base):
        revision.gate = base.gate
        revision.save(update_fields=["gate"])


def _needs_test(revision: Revision) -> bool:
    deployment = revision.deployment
    return bool(deployment.test_set and deployment.live and not _has_same_answers(revision, deployment.live))


def _has_same_answers(revision: Revision, other: Revision) -> bool:
    """A fallback that only covers errors changes no answer of the test."""
    names = [*Revision.ANSWER_SETTINGS, "min_accuracy", "min_confidence"]
    if revision.min_accuracy:
        names.append("fallback")
    return all(getattr(revision, name) == getattr(other, name) for name in names)


def _has_passed(revision: Revision) -> bool:
    return bool(revision.gate.get("passed")) and revision.gate["conditions"] == _get_conditions(revision)


def _get_conditions(revision: Revision) -> dict[str, Any]:
    deployment = revision.deployment
    return {
        "baseline": deployment.live and deployment.live.number,
        "test_set": str(test_sets.find_test_set(deployment.test_set)),
        "rubric": deployment.rubric and resolve_rubric(deployment.rubric).reference,
        "judge": deployment.judge,
        "margin": deployment.margin,
    }


def _plan_test(revision: Revision) -> list[Evaluation]:
    deployment = revision.deployment
    assert deployment.live is not None
    return test_runs.plan_test_run(
        Target.from_revision(revision),
        test_sets.find_test_set(deployment.test_set),
        rubric=deployment.rubric,
        judge=deployment.judge,
        baseline=Target.from_revision(deployment.live),
        margin=deployment.margin,
    )


def _judge_evaluation(evaluation: Evaluation) -> tuple[bool, str]:
    """A small test set can seldom show a margin, so a revision also passes if no single case got worse."""
    verdict = evaluation.verdict
    if verdict is None or evaluation.baseline is None:
        return False, "No case was scored for both it and the live revision."
    if verdict.outcome != "unclear":
        return verdict.passed, verdict.explanation
    scores = {item["key"]: item["score"] or 0 for item in exports.iter_items(evaluation)}
    baseline_items = exports.iter_items(evaluation.baseline)
    if regression_count := sum(scores.get(item["key"], 0) < (item["score"] or 0) for item in baseline_items):
        return False, f"{verdict.explanation} Cases that got worse: {regression_count:,}."
    return True, f"No case of {len(scores):,} got worse."
