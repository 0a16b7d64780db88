"""Finished rankings: annotation writes them, and the leaderboard and the judge's agreement read them."""

from collections.abc import Iterator

import orjson
from django.db.models import Count

from training.records import Record, to_json
from webapp.datasets.models import Judgment


def build(origin: str, task: str, annotator_id: int, record: Record) -> Judgment:
    """`record` holds this annotator's ranks. A response without a model, such as a rewrite, is in no battle."""
    named = [response for response in record.responses if response.model]
    ranks = sorted({response.rank for response in named})
    outcome = sorted((response.model, ranks.index(response.rank)) for response in named)
    return Judgment(
        origin=origin,
        task=task,
        annotator_id=annotator_id,
        exchange_id=record.meta.get("exchange"),
        outcome=orjson.dumps(outcome).decode(),
        data=to_json(record),
    )


def save(origin: str, task: str, annotator_id: int, record: Record) -> None:
    """One statement, which also amends the judgment with the same origin."""
    Judgment.objects.bulk_create(
        [build(origin, task, annotator_id, record)],
        update_conflicts=True,
        unique_fields=["origin"],
        update_fields=["outcome", "data"],
    )


def count_outcomes() -> Iterator[tuple[list[tuple[str, int]], int]]:
    """Each distinct ranking as (model, rank) entries, and how often it was given."""
    for outcome, times in Judgment.objects.values_list("outcome").annotate(times=Count("*")).order_by():
        yield [(model, rank) for model, rank in orjson.loads(outcome)], times
