"""Comparing two runs item by item, and keeping each run's verdict against its baseline up to date."""

from dataclasses import dataclass
from typing import NamedTuple

from django.db import transaction
from django.db.models import Q

from evaluation.verdict import Verdict, compute_verdict
from inference.errors import Refused
from webapp.catalog.models import LanguageModel
from webapp.evals.models import Evaluation


class NotComparableError(Refused):
    """Two runs have no scores that can be paired."""


class _ItemRow(NamedTuple):
    key: str
    position: int
    score: float
    weight: float
    degenerate: bool | None


@dataclass(frozen=True)
class RunComparison:
    verdict: Verdict  # of the first run, with the second as its baseline
    # Positions in the first and in the second run, of the items on which that run did better. Largest difference first.
    first_better: list[tuple[int, int]]
    second_better: list[tuple[int, int]]


def compare_runs(first: Evaluation, second: Evaluation, margin: float = 0.0, baseline_name: str = "") -> RunComparison:
    """Compare over the items that both runs scored, and that neither model was trained on."""
    if not (first.finished and second.finished):
        raise NotComparableError("Only finished runs can be compared.")
    if first.summary["metric"] != second.summary["metric"]:
        raise NotComparableError("These two runs score their items differently.")
    second_rows = {row.key: row for row in _load_rows(second)}
    pairs = [(row, second_rows[row.key]) for row in _load_rows(first) if row.key in second_rows]
    if not pairs:
        raise NotComparableError(
            f"{first.target_name} and {second.target_name} have no item in common that both answered and neither "
            "was trained on."
        )
    checked = [(a, b) for a, b in pairs if a.degenerate is not None and b.degenerate is not None]
    verdict = compute_verdict(
        [a.score for a, _ in pairs],
        [b.score for _, b in pairs],
        first.metric,
        baseline=baseline_name or second.target_name,
        weights=[a.weight for a, _ in pairs],
        margin=margin,
        degenerate=[bool(a.degenerate) for a, _ in checked],
        baseline_degenerate=[bool(b.degenerate) for _, b in checked],
    )
    sign = 1 if first.metric.higher_is_better else -1
    leads = [(sign * (a.score - b.score), (a.position, b.position)) for a, b in pairs]
    leads.sort(key=lambda lead: -abs(lead[0]))
    first_better = [positions for lead, positions in leads if lead > 0]
    return RunComparison(verdict, first_better, [positions for lead, positions in leads if lead < 0])


def record_comparisons(evaluation: Evaluation) -> None:
    """Store the verdicts of a run that has just finished. Safe to repeat."""
    refresh_comparisons(evaluation.model, evaluation.benchmark)
    _compare_with_previous(evaluation)
    if evaluation.has_chosen_baseline:
        if evaluation.baseline_id is None:
            raise NotComparableError(f"The baseline's run for {evaluation} has been deleted.")
        baseline = Evaluation.objects.get(pk=evaluation.baseline_id)
        _save_verdict(evaluation, baseline, compare_runs(evaluation, baseline, evaluation.margin).verdict)


def refresh_comparisons(model: LanguageModel, benchmark: str) -> None:
    """Mark the model's newest run as current, and compare it and its children's with their parents'. Safe to repeat."""
    runs = Evaluation.objects.filter(benchmark=benchmark, finished__isnull=False)
    with transaction.atomic():
        newest = runs.filter(model=model).values_list("pk", flat=True).first()
        runs.filter(model=model).update(is_current=Q(pk=newest or 0))
    affected = runs.current().filter(Q(model=model) | Q(model__parent=model), has_chosen_baseline=False)
    for run in affected.select_related("model"):
        baseline = runs.current().filter(model=run.model.parent_id).first() if run.model.parent_id else None
        verdict = _try_comparison(run, baseline) if baseline else None
        _save_verdict(run, baseline if verdict else None, verdict)


def _compare_with_previous(evaluation: Evaluation) -> None:
    """After a change of the system prompt or sampling settings, compare with the same model's result before it."""
    runs = Evaluation.objects.filter(model=evaluation.model_id, benchmark=evaluation.benchmark, pk__lt=evaluation.pk)
    previous = runs.exclude(finished=None).first()
    if previous and previous.differs_in_serving(evaluation.serving):
        verdict = _try_comparison(evaluation, previous, "its previous settings")
        change = verdict.to_json() if verdict else {}
        Evaluation.objects.filter(pk=evaluation.pk).update(previous=previous, previous_change=change)


def _try_comparison(run: Evaluation, baseline: Evaluation, baseline_name: str = "") -> Verdict | None:
    try:
        return compare_runs(run, baseline, baseline_name=baseline_name).verdict
    except NotComparableError:
        return None


def _save_verdict(run: Evaluation, baseline: Evaluation | None, verdict: Verdict | None) -> None:
    # A lower score with the question hidden is no regression.
    regressed = bool(verdict and verdict.outcome == "worse" and not run.settings["choices_only"])
    change = verdict.to_json() if verdict else {}
    Evaluation.objects.filter(pk=run.pk).update(baseline=baseline, change=change, regressed=regressed)


def _load_rows(run: Evaluation) -> list[_ItemRow]:
    rows = run.items.filter(weight__gt=0, contaminated=False).values_list(*_ItemRow._fields)
    return list(map(_ItemRow._make, rows))
