"""Counting requests, tokens, cost and latency. Counts gather in memory, and the sweeper adds them to the database."""

import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import Sum
from django.utils import timezone
from prometheus_client import Counter as CounterMetric
from prometheus_client import Histogram as HistogramMetric

from webapp.http.metrics import REGISTRY
from webapp.serving import histograms
from webapp.serving.models import Period, UsageCount

RETENTION = {Period.HOUR: timedelta(days=3), Period.DAY: timedelta(days=400)}  # months are kept for good
_LABELS = ("deployment", "model", "key", "shadow")
_SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_COUNTER_METRICS = {
    name: CounterMetric(f"whetstone_generation_{name}", description, _LABELS, registry=REGISTRY)
    for name, description in {
        "requests": "Requests that ended at this model",
        "errors": "Requests whose caller got an error",
        "fallbacks": "Requests that this model passed to a fallback",
        "covered_errors": "Fallbacks for a cause other than low confidence",
        "prompt_tokens": "Tokens read",
        "completion_tokens": "Tokens written",
        "cost": "Cost at the prices that admins have set",
    }.items()
}
_HISTOGRAM_METRICS = {
    name: HistogramMetric(
        f"whetstone_generation_{name}_seconds", description, _LABELS, buckets=_SECONDS_BUCKETS, registry=REGISTRY
    )
    for name, description in {"latency": "Time to the last token", "first_token": "Time to the first token"}.items()
}


class UsageKey(NamedTuple):
    """The values of `UsageCount.DIMENSIONS`."""

    deployment: str
    revision: int
    rollout: int
    model: str
    key_id: int
    shadow: bool


@dataclass
class Totals:
    """The sum of any number of `UsageCount` rows."""

    counters: defaultdict[str, float] = field(default_factory=lambda: defaultdict(int))
    histograms: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, values: Mapping[str, Any]) -> None:
        """Add the `UsageCount.COUNTERS` and `UsageCount.HISTOGRAMS` that `values` has."""
        for name, value in values.items():
            if name in UsageCount.COUNTERS:
                self.counters[name] += value
            elif name in UsageCount.HISTOGRAMS:
                self.histograms[name].update(value)

    def to_fields(self) -> dict[str, Any]:
        return {**self.counters, **self.histograms}


_pending: defaultdict[UsageKey, Totals] = defaultdict(Totals)
_saving: dict[UsageKey, Totals] = {}  # taken from `_pending`, and not yet committed
_pending_lock = threading.Lock()
_flush_lock = threading.Lock()


def record_usage(key: UsageKey, counters: dict[str, float], durations: dict[str, float]) -> None:
    """Count one attempt. `durations` maps names of `UsageCount.HISTOGRAMS` to seconds. This makes no query."""
    buckets = {name: {histograms.get_bucket(seconds): 1} for name, seconds in durations.items()}
    with _pending_lock:
        _pending[key].add(counters | buckets)
    metrics = _get_metrics(key.deployment, key.model, str(key.key_id or ""), str(key.shadow).lower())
    for name, amount in counters.items():
        if amount:
            metrics[name].inc(amount)
    for name, seconds in durations.items():
        metrics[name].observe(seconds)


@cache
def _get_metrics(*labels: str) -> dict[str, Any]:
    return {name: metric.labels(*labels) for name, metric in [*_COUNTER_METRICS.items(), *_HISTOGRAM_METRICS.items()]}


def flush_counts() -> None:
    """Add this process's counts to the database. If that fails, the next call tries them again."""
    with _flush_lock:
        with _pending_lock:
            for key, totals in _pending.items():
                _saving.setdefault(key, Totals()).add(totals.to_fields())
            _pending.clear()
        if not _saving:
            return
        now = timezone.now()
        with transaction.atomic():
            for key in sorted(_saving):  # in one order, so that processes cannot deadlock
                for period in Period:
                    _add_to_row(period, get_period_start(period, now), key, _saving[key])
        with _pending_lock:
            _saving.clear()


def _add_to_row(period: Period, start: datetime, key: UsageKey, totals: Totals) -> None:
    row, _ = UsageCount.objects.select_for_update().get_or_create(period=period, start=start, **key._asdict())
    combined = Totals()
    combined.add(vars(row))
    combined.add(totals.to_fields())
    UsageCount.objects.filter(pk=row.pk).update(**combined.to_fields())


def get_period_start(period: str, moment: datetime) -> datetime:
    """Return the start of the hour, day or month that holds `moment`, in TIME_ZONE."""
    start = timezone.localtime(moment).replace(minute=0, second=0, microsecond=0)
    if period == Period.HOUR:
        return start
    return start.replace(hour=0) if period == Period.DAY else start.replace(day=1, hour=0)


def get_monthly_cost(key_id: int) -> float:
    """Return what a key has spent in this calendar month, with what this process has not yet saved."""
    with _pending_lock:
        unsaved = [*_pending.items(), *_saving.items()]
        unsaved_cost = sum(totals.counters.get("cost", 0) for key, totals in unsaved if key.key_id == key_id)
    start = get_period_start(Period.MONTH, timezone.now())
    rows = UsageCount.objects.filter(period=Period.MONTH, start=start, key_id=key_id)
    return unsaved_cost + (rows.aggregate(total=Sum("cost"))["total"] or 0)


def delete_expired_counts() -> None:
    for period, retention in RETENTION.items():
        UsageCount.objects.filter(period=period, start__lt=timezone.now() - retention).delete()
