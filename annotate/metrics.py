"""A project's progress, agreement and annotators, worked out from its totals alone."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass
from datetime import date, timedelta
from itertools import accumulate, product
from typing import Any

from annotate.criteria import Criterion, is_scale
from annotate.ledger import FINISHED
from annotate.models import Project, Task
from annotate.tally import FIXED_POINT_SCALE, TIME_STEPS, VERDICTS, format_criterion_key
from evaluation.statistics import Estimate, compute_wilson_interval

State = Task.State
Totals = Mapping[str, int]


def _estimate_share(totals: Totals, name: str) -> Estimate | None:
    """The interval takes each task as one right-or-wrong trial, which errs on the wide side."""
    tasks = totals.get(f"{name} count", 0)
    return compute_wilson_interval(totals.get(f"{name} sum", 0) / FIXED_POINT_SCALE / tasks, tasks) if tasks else None


def _rescale_for_chance(share: Estimate, by_chance: float) -> Estimate:
    """On the scale where a share of 1 is 1, and one of `by_chance` is 0."""
    value, low, high = (max(((x or 0) - by_chance) / (1 - by_chance), -1) for x in astuple(share))
    return Estimate(value, low, high)


def compute_alpha(totals: Totals) -> Estimate | None:
    """Krippendorff's nominal alpha. None until two people have answered one task, with more than ties."""
    counts = [totals.get(f"verdict {verdict}", 0) / FIXED_POINT_SCALE for verdict in VERDICTS]
    total = sum(counts)
    if max(counts) == total:
        return None
    by_chance = sum(count * (count - 1) for count in counts) / (total * (total - 1))
    return _rescale_for_chance(
        compute_wilson_interval(totals.get("matches", 0) / FIXED_POINT_SCALE / total, totals.get("tau count", 1)),
        by_chance,
    )


def compute_criterion_alpha(totals: Totals, criterion: Criterion) -> Estimate | None:
    """Krippendorff's alpha over responses: nominal for labels, and interval for a scale."""
    name = criterion["name"]
    options = [
        option for option in criterion["options"] if format_criterion_key(name, option) in totals
    ]  # those in use
    cells = {
        (a, b): totals.get(format_criterion_key(name, a, b), 0) / FIXED_POINT_SCALE
        for a, b in product(options, repeat=2)
    }
    margins = {a: sum(cells[a, b] for b in options) for a in options}
    total = sum(margins.values())
    if max(margins.values(), default=0) == total:
        return None
    span = len(criterion["options"]) - 1
    distances = {(a, b): ((a - b) / span) ** 2 if is_scale(criterion) else a != b for a, b in cells}
    observed = sum(cells[pair] * distance for pair, distance in distances.items()) / total
    expected = sum(margins[a] * margins[b] * distance for (a, b), distance in distances.items()) / (total * (total - 1))
    return _rescale_for_chance(compute_wilson_interval(1 - observed, totals[format_criterion_key(name)]), 1 - expected)


def compute_rating_shares(totals: Totals, criterion: Criterion) -> list[tuple[Any, float]]:
    """How often each option was picked. Options that nobody picked are left out."""
    counts = {option: totals.get(format_criterion_key(criterion["name"], option), 0) for option in criterion["options"]}
    return [(option, count / sum(counts.values())) for option, count in counts.items() if count]


def compute_mutual_agreement(totals: Totals) -> float | None:
    """The share of a person's choices on pairs that match a colleague's, over everybody."""
    count = sum(amount for key, amount in totals.items() if key.endswith(" agreement count"))
    matched = sum(amount for key, amount in totals.items() if key.endswith(" agreement sum"))
    return matched / FIXED_POINT_SCALE / count if count else None


def summarize_project(project: Project) -> dict[str, Any]:
    """Progress and agreement, as JSON."""
    totals = project.tally
    estimates = {"alpha": compute_alpha(totals), "tau_x": estimate_tau_x(totals)}
    by_criterion = {criterion["name"]: compute_criterion_alpha(totals, criterion) for criterion in project.criteria}
    return {
        **asdict(ProjectProgress.from_totals(totals)),
        **{name: estimate and asdict(estimate) for name, estimate in estimates.items()},
        "criteria": {name: estimate and asdict(estimate) for name, estimate in by_criterion.items()},
    }


def estimate_tau_x(totals: Totals) -> Estimate | None:
    """The mean over tasks of the mean over their pairs of annotators."""
    share = _estimate_share(totals, "tau")
    return _rescale_for_chance(share, 0.5) if share else None


@dataclass(frozen=True, slots=True)
class ProjectProgress:
    states: dict[str, int]
    answers: int
    ranked: int  # tasks that an annotator or an admin has judged, finished or not

    @classmethod
    def from_totals(cls, totals: Totals) -> "ProjectProgress":
        states = {state: totals.get(f"state {state}", 0) for state in State.values}
        return cls(states, totals.get("answers", 0), totals.get("ranked", 0))

    @property
    def finished(self) -> int:
        return sum(self.states[state] for state in FINISHED)

    @property
    def total(self) -> int:
        return sum(self.states.values()) - self.states[State.GOLD] - self.states[State.DROPPED]

    @property
    def left(self) -> int:
        return self.total - self.finished


def count_daily_answers(totals: Totals, today: date, days: int = 14) -> dict[date, int]:
    dates = (today - timedelta(days=back) for back in reversed(range(days)))
    return {day: totals.get(f"day {day.isoformat()}", 0) for day in dates}


@dataclass(frozen=True, slots=True)
class AnnotatorStats:
    id: int
    answers: int
    skips: int
    rewrites: int
    seconds: float | None  # the median, to within 6%
    agreement: Estimate | None  # verdicts on pairs that match a colleague's
    gold: Estimate | None
    position: Estimate | None  # pairs won by the response shown earlier
    length: Estimate | None  # pairs won by the longer response


def list_annotator_stats(totals: Totals) -> list[AnnotatorStats]:
    """Those with the most answers first."""
    totals_by_annotator: dict[int, dict[str, int]] = defaultdict(dict)
    for key, amount in totals.items():
        annotator, _, name = key.partition(" ")
        if annotator.isdigit():
            totals_by_annotator[int(annotator)][name] = amount
    return sorted(
        (_build_annotator_stats(*item) for item in totals_by_annotator.items()),
        key=lambda annotator: (-annotator.answers, annotator.id),
    )


def _build_annotator_stats(annotator: int, totals: Totals) -> AnnotatorStats:
    answers, skips, rewrites = (totals.get(name, 0) for name in ("answers", "skips", "rewrites"))
    bins = sorted((int(key[5:]), count) for key, count in totals.items() if key.startswith("time "))
    running = zip(bins, accumulate(count for _, count in bins), strict=True)
    median = next((2 ** (step / TIME_STEPS) for (step, _), seen in running if 2 * seen >= answers), None)
    shares = [_estimate_share(totals, name) for name in ("agreement", "gold", "position", "length")]
    return AnnotatorStats(annotator, answers, skips, rewrites, median, *shares)
