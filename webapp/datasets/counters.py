"""Numbers that are never given twice: not after a deletion, and not after a restore, which resets the sequences."""

from django.db import transaction

from webapp.datasets.models import IdCounter

EXCHANGES = "exchanges"


def get_dataset_counter_name(name: str) -> str:
    return f"versions of {name}"


@transaction.atomic
def allocate_number(name: str) -> int:
    """The next number. The counter stays locked until the caller's transaction ends."""
    counter, _ = IdCounter.objects.select_for_update().get_or_create(name=name)
    counter.last += 1
    counter.save(update_fields=["last"])
    return counter.last
