"""The jobs that fit a rubric and measure its agreement. A resumed job finds its judgments in the cache."""

import heapq
import random
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from evaluation.rubrics.agreement import Agreement, Progress, ScoredRankings, score_rankings, summarize_agreement
from evaluation.rubrics.fitting import fit_rubric
from evaluation.rubrics.schema import Rubric
from evaluation.rubrics.scoring import RubricScorer
from training.records import Record
from webapp.catalog import actions as catalog
from webapp.datasets import versions
from webapp.datasets.models import Labels, Version
from webapp.jobs.run import Run
from webapp.rubrics import actions, lookup
from webapp.rubrics.filters import compile_filter
from webapp.rubrics.models import AgreementReport, RubricVersion
from webapp.rubrics.options import DEFAULT_JUDGED_RANKINGS, MAX_RANKINGS, AgreementOptions, FitOptions
from webapp.rubrics.scoring import build_judge, build_scorer

MAX_LISTED_PAIRS = 300


def run_fit(run: Run) -> dict[str, Any]:
    if "result" in run.state:
        return run.state["result"]
    options = run.get_options(FitOptions)
    dataset = versions.find(options.dataset) if options.dataset else None
    model = catalog.find_for_job(run, options.judge) if options.judge else None
    judge = build_judge(model, owner=f"job:{run.job.pk}") if model else None
    base = RubricVersion.objects.filter(rubric__name=options.name).first()
    limit = options.limit or (DEFAULT_JUDGED_RANKINGS if judge else MAX_RANKINGS)
    rankings, notes = _sample_rankings(dataset, limit) if dataset else ({}, [])
    unranked = _sample_records(dataset, limit, is_ranked=False)[0] if dataset and judge else {}  # for their comments
    fit = fit_rubric(
        [*rankings.values(), *unranked.values()],
        guidelines=options.guidelines,
        judge=judge,
        base=base.load() if base else None,
        compile_filter=compile_filter,
        progress=_build_progress(run),
    )
    notes += fit.notes
    result: dict[str, Any] = {"notes": notes}
    report = None
    if dataset and fit.agreement:
        scored = score_rankings(RubricScorer(fit.rubric, judge, compile_filter), list(rankings.values()))
        agreement = replace(fit.agreement, criteria=summarize_agreement(fit.rubric, scored).criteria)
        report = _build_report(fit.rubric, dataset, list(rankings), scored, agreement, notes)
        report.judge, report.is_cross_validated = model, True
        result |= agreement.to_json()
    sources = [str(dataset) if dataset else "", "guidelines" if options.guidelines.strip() else ""]
    note = f"Fitted to {' and '.join(filter(None, sources))}"
    with run.open_fenced_transaction():
        version = actions.save_rubric(options.name, fit.rubric, user=run.job.user, note=note, judge=model)
        result |= {"rubric": str(version), "version": version.number} | _save_report(report, version)
        run.save(result=result)
    return result


def run_agreement(run: Run) -> dict[str, Any]:
    if "result" in run.state:
        return run.state["result"]
    options = run.get_options(AgreementOptions)
    resolved, dataset = lookup.resolve_rubric(options.rubric), versions.find(options.dataset)
    model = lookup.resolve_judge(resolved, options.judge, partial(catalog.find_for_job, run))
    rankings, notes = _sample_rankings(dataset, options.limit or dataset.records)
    if resolved.version and _is_fitted_to(resolved.version, dataset):
        notes.append(f"The rubric was fitted to {dataset.name}, so it may agree less with other rankings.")
    scorer = build_scorer(resolved, model, owner=f"job:{run.job.pk}")
    scored = score_rankings(scorer, list(rankings.values()), _build_progress(run))
    agreement = summarize_agreement(resolved.rubric, scored)
    if agreement.missing_count:
        notes.append(f"{agreement.missing_count:,} pairs lack a judgment, and are left out.")
    report = _build_report(resolved.rubric, dataset, list(rankings), scored, agreement, notes)
    report.judge = model
    result = agreement.to_json() | {"rubric": resolved.reference, "notes": notes}
    with run.open_fenced_transaction():
        result |= _save_report(report, resolved.version)
        run.save(result=result)
    return result


def _build_progress(run: Run) -> Progress:
    return lambda fraction, note: run.report_progress(fraction, 1, note)


def _is_fitted_to(version: RubricVersion, dataset: Version) -> bool:
    fits = AgreementReport.objects.filter(version__rubric=version.rubric, is_cross_validated=True)
    return fits.filter(version__number__lte=version.number, dataset__name=dataset.name).exists()


def _sample_records(dataset: Version, limit: int, *, is_ranked: bool) -> tuple[dict[int, Record], int]:
    """Return the same random `limit` records each time, by position, and how many there were to choose from."""
    draw, count = random.Random(dataset.content_hash), 0

    def iter_entries() -> Iterable[tuple[float, int, Record]]:
        nonlocal count
        for position, record in enumerate(versions.read(dataset)):
            if any(record.pairs()) == is_ranked:
                count += 1
                yield draw.random(), position, record

    sampled = {position: record for _, position, record in heapq.nsmallest(limit, iter_entries())}
    return {position: sampled[position] for position in sorted(sampled)}, count


def _sample_rankings(dataset: Version, limit: int) -> tuple[dict[int, Record], list[str]]:
    rankings, count = _sample_records(dataset, limit, is_ranked=True)
    notes = [f"A sample of {limit:,} of the {count:,} rankings was used."] if count > limit else []
    if dataset.labels in (Labels.MODEL, Labels.MIXED):
        notes.append(f"{dataset} has model-labelled rankings, so this is not agreement with people alone.")
    return rankings, notes


def _build_report(
    rubric: Rubric,
    dataset: Version,
    positions: list[int],
    scored: ScoredRankings,
    agreement: Agreement,
    notes: list[str],
) -> AgreementReport:
    """Return an unsaved report, which lists first the pairs that the rubric gets most wrong."""
    names = [criterion.name for criterion in rubric.criteria]
    margins = scored.compute_differences([[score.reward for score in row] for row in scored.scores])
    pairs = []
    for pair_index in margins.argsort(kind="stable")[:MAX_LISTED_PAIRS]:
        index, *responses = scored.pairs[pair_index]
        scores = [scored.scores[index][response] for response in responses]
        results = [{name: score.results[name][:3] for name in names} for score in scores]
        margin = round(float(margins[pair_index]), 9)
        pairs.append({"position": positions[index], "responses": responses, "margin": margin, "results": results})
    return AgreementReport(dataset=dataset, summary=agreement.to_json() | {"notes": notes}, pairs=pairs)


def _save_report(report: AgreementReport | None, version: RubricVersion | None) -> dict[str, int]:
    """Return the result's field that names the saved report. A built-in rubric has no page, and keeps none."""
    if not (report and version):
        return {}
    report.version = version
    report.save()
    return {"report": report.pk}
