"""Finding the confidence threshold at which a revision's model reaches `min_accuracy` on the test set."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from evaluation import thresholds
from evaluation.adapter import HarnessModel
from evaluation.benchmarks.base import BenchmarkSetup, load_benchmark
from evaluation.tasks import BenchmarkSettings
from inference.errors import Refused
from inference.fallback import compute_confidence, enable_confidence
from inference.protocol import Completion, Generate
from webapp.catalog.models import Revision
from webapp.datasets import test_sets, versions
from webapp.datasets.models import Version
from webapp.evals.planning import DEFAULT_RUBRIC
from webapp.jobs.run import Run
from webapp.rubrics.scoring import build_scorer
from webapp.runtime import engine
from webapp.serving.targets import Target

BATCH_SIZE = 64
UNREACHABLE_CONFIDENCE = 2.0  # No probability reaches it, so the fallback answers everything.


class _ConfidenceRecorder(HarnessModel):
    """Keeps the confidence of each answer of its latest batch."""

    confidences: list[float]

    def complete(self, requests: list[Generate], extra_tokens: Sequence[int]) -> list[list[Completion] | Refused]:
        results = super().complete(list(map(enable_confidence, requests)), extra_tokens)
        self.confidences = [0 if isinstance(result, Refused) else compute_confidence(result[0]) for result in results]
        return results


def calibrate_revision(run: Run, revision: Revision) -> None:
    """Save the revision's `min_confidence`, and in `calibration` the curve that it was chosen from."""
    assert revision.min_accuracy is not None
    test_set = test_sets.find_test_set(revision.deployment.test_set)
    confidences, correct = _score_cases(run, revision, test_set)
    points = thresholds.compute_operating_points(confidences, correct)
    chosen = thresholds.choose_operating_point(points, revision.min_accuracy)
    revision.min_confidence = chosen.threshold if chosen else UNREACHABLE_CONFIDENCE
    revision.calibration = {
        "test_set": str(test_set),
        "count": len(confidences),
        "chosen": chosen and asdict(chosen),
        "points": list(map(asdict, points)),
        "summary": _describe_threshold(revision, test_set, len(confidences), chosen),
    }
    with run.open_fenced_transaction():
        revision.save(update_fields=["min_confidence", "calibration"])
    run.log(revision.calibration["summary"])


def _score_cases(run: Run, revision: Revision, test_set: Version) -> tuple[list[float], list[bool]]:
    """Return the model's confidence in its answer to each case, and whether that answer passes the rubric."""
    deployment, owner = revision.deployment, f"job:{run.job.pk}"
    if revision.model is None:
        raise Refused(f"{revision.model_name} has been deleted.")
    target = replace(Target.from_model(revision.model), revision=revision)  # without its fallback
    model = _ConfidenceRecorder(engine.get_client(), target.spec, owner=owner)
    model.prepare_request = lambda request: target.prepare(request)[0]
    scorer = build_scorer(deployment.rubric or DEFAULT_RUBRIC, deployment.judge or None, owner=owner)
    setup = BenchmarkSetup(BenchmarkSettings("rubric"), model, records=versions.read(test_set), scorer=scorer)
    benchmark = load_benchmark(setup)
    confidences: list[float] = []
    correct: list[bool] = []
    for start in range(0, len(benchmark.questions), BATCH_SIZE):
        run.report_progress(start, len(benchmark.questions), f"Calibrating the confidence of {revision.model_name}")
        scores = benchmark.evaluate(benchmark.questions[start : start + BATCH_SIZE])
        confidences += model.confidences
        correct += [score.score == 1 for score in scores]  # A missing judgment cannot support a promise.
    return confidences, correct


def _describe_threshold(
    revision: Revision, test_set: Version, case_count: int, chosen: thresholds.OperatingPoint | None
) -> str:
    model, fallback, min_accuracy = revision.model_name, revision.fallback_name, revision.min_accuracy or 0
    if chosen:
        return (
            f"{model} answers where its confidence is at least {chosen.threshold:.2%}, and {fallback} otherwise. "
            f"On {test_set} that is {chosen.coverage:.1%} of {case_count:,} cases, with an accuracy of "
            f"{chosen.accuracy:.1%} (lower confidence bound {chosen.lower_bound:.1%})."
        )
    return (
        f"No threshold shows an accuracy of {min_accuracy:.1%} on the {case_count:,} cases of {test_set}, so "
        f"{fallback} answers everything. It takes at least {thresholds.count_required_cases(min_accuracy):,} confident "
        "answers without an error. Add cases, lower the minimum accuracy, or train a better model."
    )
