"""OpenAI's list objects, which are paged by the id of the last item seen."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from django.db.models import Model, QuerySet
from django.http import HttpRequest
from ninja import Field, Schema

from inference.errors import NotFound

MAX_PAGE = 100
Row = TypeVar("Row", bound=Model)
Order = Literal["asc", "desc"]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class Cursor(Schema):
    after: str = ""
    limit: int = Field(20, ge=1, le=10_000)


def find(rows: QuerySet[Row], public_id: str) -> Row:
    row = rows.filter(public_id=public_id).first()
    if row is None:
        raise NotFound(f"There is no {rows.model._meta.verbose_name} with the id {public_id[:100]}.")
    return row


def list_object(items: Iterable[dict[str, Any]], limit: int) -> dict[str, Any]:
    """The first of `items`. Past `MAX_PAGE`, a client asks for the next page, as it does whenever `has_more`."""
    limit = min(limit, MAX_PAGE)
    page = list(islice(items, limit + 1))
    data = page[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(page) > limit}


def filter_after_cursor(rows: QuerySet[Row], cursor: Cursor, order: Order) -> QuerySet[Row]:
    """Ids sort by age, so a cursor still works after its row has been deleted."""
    if cursor.after:
        rows = rows.filter(**{"public_id__gt" if order == "asc" else "public_id__lt": cursor.after})
    return rows.order_by("public_id" if order == "asc" else "-public_id")


def parse_metadata_filter(request: HttpRequest) -> dict[str, str]:
    """The pairs of `?metadata[key]=value`."""
    return {
        match[1]: str(value)
        for name, value in request.GET.items()
        if (match := re.fullmatch(r"metadata\[(.*)\]", name))
    }
