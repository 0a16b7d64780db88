"""Exchanges that people chose to share from their chats and from the arena."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from django.db import transaction

from training.records import Record, to_json
from webapp.datasets import counters
from webapp.datasets.models import SharedExchange

Kind, Status = SharedExchange.Kind, SharedExchange.Status


def share(owner: Any, kind: str, origin: str, record: Record, *, comment: str = "") -> SharedExchange:
    """Offer `record` for review. A change of mind about the same origin withdraws what was shared before."""
    data = to_json(record)
    with transaction.atomic():
        existing = SharedExchange.objects.filter(owner=owner, origin=origin)
        existing.exclude(kind=kind, data=data).delete()
        if comment:
            existing.update(comment=comment)
        defaults = {
            "kind": kind,
            "data": data,
            "comment": comment,
            "id": partial(counters.allocate_number, counters.EXCHANGES),
        }
        return SharedExchange.objects.get_or_create(owner=owner, origin=origin, defaults=defaults)[0]


def withdraw(owner: Any, origin: str) -> None:
    """Delete the exchange and what was derived from it. Versions that are frozen already stay as they are."""
    SharedExchange.objects.filter(owner=owner, origin=origin).delete()


def withdraw_all(owner: Any, prefix: str = "") -> None:
    """Withdraw every exchange whose origin starts with `prefix`, such as those of one conversation."""
    SharedExchange.objects.filter(owner=owner, origin__startswith=prefix).delete()


def review(exchange_id: int, reviewer: Any, *, approve: bool) -> bool:
    """Approve or reject an exchange, also to overrule an earlier review. False if it has been withdrawn."""
    status = Status.APPROVED if approve else Status.REJECTED
    return bool(SharedExchange.objects.filter(pk=exchange_id).update(status=status, reviewer=reviewer))


def approve_pending(kinds: Sequence[str], reviewer: Any, *, until: int) -> None:
    pending = SharedExchange.objects.filter(kind__in=kinds, status=Status.PENDING, pk__lte=until)
    while batch := list(pending.values_list("pk", flat=True)[:500]):
        pending.filter(pk__in=batch).update(status=Status.APPROVED, reviewer=reviewer)


def iter_records(kinds: Sequence[str], statuses: Sequence[str] = (Status.APPROVED,)) -> Iterator[Record]:
    """Oldest first, a page at a time, so that the caller may write between two records."""
    exchanges = SharedExchange.objects.filter(kind__in=kinds, status__in=statuses).order_by("pk")
    last = 0
    while page := list(exchanges.filter(pk__gt=last)[:500]):
        yield from (exchange.record for exchange in page)
        last = page[-1].pk
