"""Listing stored completions: a stable cursor, and memory bounded whatever their size."""

from collections.abc import Callable, Iterator
from typing import Any

import orjson
from django.db.models import QuerySet
from django.http import HttpResponse, HttpResponseBase

from inference.errors import NotFound
from webapp.api.models import DeletedCompletion, StoredCompletion
from webapp.http.downloads import ChunkedResponse

MAX_BATCH_BYTES = 16 * 2**20
MAX_BATCH_ROWS = 200
Selection = QuerySet[StoredCompletion]


def filter_after(selected: Selection, completion_id: str, *, newest_first: bool) -> Selection:
    """Return the rows that follow `completion_id` in the order of storing, which is when each reply ended."""
    selected = selected.order_by("-pk" if newest_first else "pk")
    if not completion_id:
        return selected
    position = StoredCompletion.objects.filter(public_id=completion_id).values_list("pk", flat=True).first()
    position = position or DeletedCompletion.objects.filter(pk=completion_id).values_list("position", flat=True).first()
    if position is None:
        raise NotFound(f"There is no stored completion with the id {completion_id[:100]}.")
    return selected.filter(pk__lt=position) if newest_first else selected.filter(pk__gt=position)


def iter_rows(selected: Selection, sizes: list[tuple[int, int]]) -> Iterator[StoredCompletion]:
    """Yield the rows of `selected` that `sizes` lists as (primary key, size), loading MAX_BATCH_BYTES at a time."""
    batch: list[int] = []
    batch_bytes = 0
    for pk, size in sizes:
        if batch and (batch_bytes + size > MAX_BATCH_BYTES or len(batch) == MAX_BATCH_ROWS):
            yield from selected.filter(pk__in=batch)
            batch, batch_bytes = [], 0
        batch.append(pk)
        batch_bytes += size
    yield from selected.filter(pk__in=batch)


def iter_oldest_first(selected: Selection) -> Iterator[StoredCompletion]:
    """Yield every row with no cursor left open, so that the caller may write in between."""
    selected, last_pk = selected.order_by("pk"), 0
    while sizes := list(selected.filter(pk__gt=last_pk).values_list("pk", "size")[:MAX_BATCH_ROWS]):
        yield from iter_rows(selected, sizes)
        last_pk = sizes[-1][0]


def respond_with_page(
    selected: Selection,
    serialize: Callable[[StoredCompletion], Any],
    envelope: dict[str, Any],
    items_key: str,
    *,
    limit: int,
    offset: int = 0,
) -> HttpResponseBase:
    """Return `envelope` as JSON, with a page of `selected` under `items_key`. A large page is streamed."""
    rows = list(selected.values_list("pk", "size", "public_id")[offset : offset + limit + 1])
    page = rows[:limit]
    first_id, last_id = (page[0][2], page[-1][2]) if page else (None, None)
    envelope = envelope | {"first_id": first_id, "last_id": last_id, "has_more": len(rows) > limit}
    sizes = [(pk, size) for pk, size, _ in page]

    def iter_chunks() -> Iterator[bytes]:
        yield orjson.dumps(envelope).removesuffix(b"}") + b',"%b":[' % items_key.encode()
        for index, stored in enumerate(iter_rows(selected, sizes)):
            if index:
                yield b","
            yield orjson.dumps(serialize(stored))
        yield b"]}"

    is_large = sum(size for _, size in sizes) > MAX_BATCH_BYTES
    response_class = ChunkedResponse if is_large else HttpResponse
    return response_class(iter_chunks(), content_type="application/json")
