"""Usage over a span of time, in total, by period, and for each deployment, model and key."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from django.utils import timezone

from webapp.accounts.models import ApiKey
from webapp.deployments.billing import format_key
from webapp.serving import histograms, usage
from webapp.serving.models import Period, UsageCount
from webapp.serving.usage import Totals

SpanName = Literal["day", "month", "year"]
_SOURCE_DIMENSIONS = "deployment", "model", "key_id"
_SHADOW_COUNTERS = "prompt_tokens", "completion_tokens", "cost"  # A shadow request costs tokens, and has no caller.


@dataclass(frozen=True)
class Span:
    label: str
    period: Period
    period_count: int
    date_format: str


SPANS: dict[str, Span] = {
    "day": Span("24 hours", Period.HOUR, 24, "%H:%M"),
    "month": Span("30 days", Period.DAY, 30, "%b %d"),
    "year": Span("12 months", Period.MONTH, 12, "%b %y"),
}


def build_report(span_name: str, *, deployment: str = "", model: str = "", key: int | None = None) -> dict[str, Any]:
    """Return `total`, and lists of `periods`, `deployments`, `models` and `keys`, of the rows that match."""
    usage.flush_counts()
    span = SPANS[span_name]
    starts = _list_period_starts(span)
    filters = {
        name: value for name, value in {"deployment": deployment, "model": model, "key_id": key}.items() if value
    }
    rows = UsageCount.objects.filter(period=span.period, start__gte=starts[0], **filters)
    by_start: defaultdict[datetime, Totals] = defaultdict(Totals)
    by_source: defaultdict[tuple[Any, ...], Totals] = defaultdict(Totals)  # Far fewer than the rows.
    columns = "start", "shadow", *_SOURCE_DIMENSIONS, *UsageCount.COUNTERS, *UsageCount.HISTOGRAMS
    for row in map(dict[str, Any], rows.values(*columns)):
        counts = {name: row[name] for name in _SHADOW_COUNTERS} if row["shadow"] else row
        by_start[row["start"]].add(counts)
        by_source[tuple(row[name] for name in _SOURCE_DIMENSIONS)].add(counts)
    total = Totals()
    groups: dict[str, defaultdict[Any, Totals]] = {dimension: defaultdict(Totals) for dimension in _SOURCE_DIMENSIONS}
    for source, totals in by_source.items():
        for target in total, *(groups[name][value] for name, value in zip(_SOURCE_DIMENSIONS, source, strict=True)):
            target.add(totals.to_fields())
    return {
        "total": summarize_totals(total, is_model=bool(model)),
        "periods": [{"start": start} | summarize_totals(by_start[start], bool(model)) for start in starts],
        "deployments": _summarize_group(groups["deployment"], is_model=bool(model)),
        "models": _summarize_group(groups["model"], is_model=True),
        "keys": _name_keys(_summarize_group(groups["key_id"], is_model=bool(model))),
    }


def summarize_totals(totals: Totals, is_model: bool = False) -> dict[str, Any]:
    """For one model (`is_model`), a request that it passed to a fallback counts too, as does the error behind that."""
    counters = totals.counters
    requests = counters["requests"] + (counters["fallbacks"] if is_model else 0)
    errors = counters["errors"] + (counters["covered_errors"] if is_model else 0)
    summary = {
        "requests": requests,
        "errors": errors,
        "error_share": errors / requests if requests else None,
        "fallbacks": counters["fallbacks"],
        "fallback_share": counters["fallbacks"] / requests if requests else None,
        "prompt_tokens": counters["prompt_tokens"],
        "completion_tokens": counters["completion_tokens"],
        "cost": counters["cost"],
    }
    for name in UsageCount.HISTOGRAMS:
        summary[f"{name}_p50"] = histograms.compute_quantile(totals.histograms[name], 0.5)
        summary[f"{name}_p95"] = histograms.compute_quantile(totals.histograms[name], 0.95)
    return summary


def _list_period_starts(span: Span) -> list[datetime]:
    starts = [usage.get_period_start(span.period, timezone.now())]
    while len(starts) < span.period_count:
        starts.append(usage.get_period_start(span.period, starts[-1] - timedelta(seconds=1)))
    return starts[::-1]


def _summarize_group(group: dict[Any, Totals], is_model: bool) -> list[dict[str, Any]]:
    summaries = [{"name": name} | summarize_totals(totals, is_model) for name, totals in group.items() if name]
    return sorted(summaries, key=lambda summary: -summary["requests"])


def _name_keys(summaries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    api_keys = ApiKey.objects.select_related("user").in_bulk([summary["name"] for summary in summaries])
    names = {pk: format_key(api_key) for pk, api_key in api_keys.items()}
    return [
        summary | {"id": summary["name"], "name": names.get(summary["name"], f"Revoked key {summary['name']}")}
        for summary in summaries
    ]
