"""What a run's items add up to."""

from collections import defaultdict
from dataclasses import asdict
from statistics import fmean
from typing import Any

from evaluation.benchmarks.base import Benchmark
from evaluation.statistics import estimate
from inference.errors import Refused

Item = dict[str, Any]


def summarize(benchmark: Benchmark, all_items: list[Item]) -> dict[str, Any]:
    """An item that overlaps the model's training data has an "overlap". One that is "unanswered" is in no score."""
    items = [item for item in all_items if "unanswered" not in item]
    refusals = [item["unanswered"] for item in all_items if "unanswered" in item]
    if not items:
        raise Refused(f"No item was answered and scored. {refusals[0]}")
    left_out = f"{len(refusals):,} of {len(all_items):,} items were not scored, and count for nothing. The first: "
    scale = benchmark.get_metric_spec(items)

    def summarize_scores(subset: list[Item]) -> dict[str, Any]:
        if not subset:
            return {"count": 0, "score": None, "interval": [None, None]}
        mean = estimate([item["score"] for item in subset], [item["weight"] for item in subset], bounded=scale.bounded)
        return {"count": len(subset), "score": mean.value, "interval": [mean.low, mean.high]}

    subjects, metrics = defaultdict(list), defaultdict(list)
    for item in items:
        subjects[item["subject"]].append(item)
        for name, value in item["metrics"].items():
            metrics[name].append(value)
    clean = [item for item in items if "overlap" not in item]
    return {
        **summarize_scores(items),
        "unanswered": len(refusals),
        **asdict(scale),
        "shots": benchmark.shots,
        "metrics": {name: fmean(values) for name, values in metrics.items()} | benchmark.compute_corpus_metrics(items),
        "subjects": [
            {"subject": name, **summarize_scores(subject_items)}
            for name, subject_items in subjects.items()
            if len(subjects) > 1
        ],
        "contaminated": len(items) - len(clean),
        "uncontaminated": summarize_scores(clean),
        **_summarize_choices([item for item in items if "predicted" in item]),
        **benchmark.summarize_details(all_items),
        "degenerate": sum(item.get("degenerate", False) for item in items),
        "notes": [*benchmark.notes, *(left_out + reason for reason in refusals[:1]), *_collect_warnings(items)],
    }


def _summarize_choices(items: list[Item]) -> dict[str, Any]:
    """The score of guessing, and how often each position was picked and was right."""
    if not items:
        return {}
    counts = [item.get("choices") or len(item["loglikelihoods"]) for item in items]
    positions = range(max(counts))
    shares = {field: [fmean(item[field] == i for item in items) for i in positions] for field in ("predicted", "gold")}
    return {"chance": fmean(1 / count for count in counts), "letters": shares}


def _collect_warnings(items: list[Item]) -> list[str]:
    """A run in which no item was really marked has no score."""
    unjudged = [item["metrics"].get("no_verdict", 0) for item in items]
    if min(unjudged) == 1:
        raise Refused("The judge gave no verdict that could be read. Choose another judge.")
    counts = {
        "had an answer that the limit on tokens cut off": sum("cut_off" in item for item in items),
        "had a degenerate answer: empty, repetitive or garbled": sum(item.get("degenerate", False) for item in items),
        "were longer than the model's context, and lost their start": sum("prompt_cut" in item for item in items),
        "had a reply that named no choice": sum(item.get("predicted", 0) is None for item in items),
        "got no verdict that could be read": sum(map(bool, unjudged)),
    }
    return [f"{count:,} of {len(items):,} items {what}." for what, count in counts.items() if count]
