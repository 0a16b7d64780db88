"""Comparing the arms of a rollout. Every interval is a confidence sequence, so it holds however often it is read."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from django.db.models import Count, Q

from evaluation.statistics import Estimate, compute_confidence_sequence
from webapp.api.models import Rating, StoredCompletion
from webapp.catalog.models import Deployment, Revision
from webapp.chat.models import Message
from webapp.datasets.models import SharedExchange
from webapp.deployments import replies
from webapp.deployments.models import ReplyScore
from webapp.serving import histograms, usage
from webapp.serving.models import Period, UsageCount


@dataclass(frozen=True)
class Measurement:
    count: int
    estimate: Estimate | None = None  # None while `count` is 0


@dataclass(frozen=True)
class Arm:
    revision: int
    requests: int
    shadow_requests: int
    rubric: Measurement  # the share of stored replies that pass
    feedback: Measurement  # the share of ratings that are positive
    errors: Measurement  # the share of requests that failed, whether or not a fallback covered for it
    latency: Measurement  # the median in seconds, without shadow requests, which run at a lower priority


def compare_arms(deployment: Deployment) -> list[Arm]:
    """Return the live revision's arm and the candidate's, over the traffic since the rollout began."""
    live, candidate = deployment.live, deployment.candidate
    if not (live and candidate):
        return []
    usage.flush_counts()
    totals: defaultdict[tuple[int, bool], usage.Totals] = defaultdict(usage.Totals)
    rows = UsageCount.objects.filter(period=Period.MONTH, deployment=deployment.name, rollout=candidate.number)
    for row in rows.values():
        totals[row["revision"], row["shadow"]].add(row)
    return [
        _measure_arm(deployment, revision, totals[revision.number, False], totals[revision.number, True])
        for revision in (live, candidate)
    ]


def estimate_share(successes: int, count: int) -> Measurement:
    return Measurement(count, compute_confidence_sequence(successes, 0, count - successes) if count else None)


def estimate_median(histogram: histograms.Histogram) -> Measurement:
    """Return the median duration. A bound is None while the durations seen cannot give one.

    A bucket lies below the median once the share of durations up to it is shown to be under one half, and so on.
    """
    cumulative = histograms.accumulate_counts(histogram)
    median = histograms.compute_quantile(histogram, 0.5)
    if median is None:
        return Measurement(0)
    total = cumulative[-1][1]

    def bound_share(entry: tuple[int, int]) -> Estimate:
        return compute_confidence_sequence(entry[1], 0, total - entry[1])

    low_index = bisect_left(cumulative, True, key=lambda entry: (bound_share(entry).high or 0) >= 0.5)
    high_index = bisect_left(cumulative, True, key=lambda entry: (bound_share(entry).low or 0) > 0.5)
    if high_index == len(cumulative):
        return Measurement(total, Estimate(median, None, None))
    low = histograms.get_upper_bound(cumulative[low_index][0] - 1)
    return Measurement(total, Estimate(median, low, histograms.get_upper_bound(cumulative[high_index][0])))


def _measure_arm(deployment: Deployment, revision: Revision, served: usage.Totals, shadowed: usage.Totals) -> Arm:
    request_count, shadow_count = int(served.counters["requests"]), int(shadowed.counters["requests"])
    error_count = int(served.counters["errors"] + served.counters["covered_errors"] + shadowed.counters["errors"])
    attempt_count = request_count + shadow_count
    return Arm(
        revision=revision.number,
        requests=request_count,
        shadow_requests=shadow_count,
        rubric=_measure_rubric(deployment, revision),
        feedback=_measure_feedback(deployment, revision),
        errors=estimate_share(min(error_count, attempt_count), attempt_count),
        latency=estimate_median(served.histograms["latency"]),
    )


def _measure_rubric(deployment: Deployment, revision: Revision) -> Measurement:
    scores = ReplyScore.objects.filter(
        revision=revision,
        rubric=replies.get_rubric_reference(deployment),
        completion__in=replies.select_rollout_completions(deployment),
    )
    counts = scores.aggregate(passes=Count("pk", filter=Q(passed=True)), total=Count("passed"))
    return estimate_share(counts["passes"], counts["total"])


def _measure_feedback(deployment: Deployment, revision: Revision) -> Measurement:
    """A correction counts as a negative rating. Ratings come from the API's stored completions and from chat."""
    assert deployment.candidate is not None
    since = deployment.candidate.created
    rated = StoredCompletion.objects.filter(revision=revision, created__gte=since).exclude(rating="", correction="")
    kinds = SharedExchange.Kind
    messages = Message.objects.filter(revision=revision, created__gte=since, shared__in=[kinds.LIKED, kinds.DISLIKED])
    positive_count = rated.filter(rating=Rating.UP, correction="").count() + messages.filter(shared=kinds.LIKED).count()
    return estimate_share(positive_count, rated.count() + messages.count())
