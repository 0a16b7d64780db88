"""Everybody's stored completions, for admins."""

from datetime import datetime
from typing import Any

import orjson
from django.http import HttpResponseBase
from ninja import Query, Schema

from webapp.accounts.access import Request
from webapp.api import stored as completions
from webapp.api import stored_lists
from webapp.api.jobs import submit_freeze_job
from webapp.api.models import StoredCompletion
from webapp.api.openai import lists
from webapp.api.options import CompletionFilter, MetadataFilter
from webapp.api.routing import JobOut, Paging, Router
from webapp.jobs.models import Job

router = Router()


class CompletionsFreezeIn(MetadataFilter):
    name: str
    test_set: bool = False


class CompletionOut(Schema):
    id: str
    created: datetime
    model: str
    metadata: dict[str, str]
    feedback: dict[str, Any] | None
    request: dict[str, Any]
    completion: dict[str, Any]


class CompletionPageOut(Schema):
    items: list[CompletionOut]
    count: int
    first_id: str | None
    last_id: str | None
    has_more: bool


@router.get("", response=CompletionPageOut)
def list_all_completions(
    request: Request, conditions: Query[CompletionFilter], paging: Query[Paging.Input], after: str = ""
) -> HttpResponseBase:
    """Newest first. `after=LAST_ID` gives the next page, and unlike `offset` repeats no row while more are stored.

    `text` searches the last user message, and `?metadata[key]=value` filters too.
    """
    selected = completions.select(**dict(conditions), metadata=lists.parse_metadata_filter(request))
    envelope = {"count": selected.count()}
    selected = stored_lists.filter_after(selected, after, newest_first=True)
    return stored_lists.respond_with_page(selected, _serialize, envelope, "items", **dict(paging))


def _serialize(stored: StoredCompletion) -> dict[str, Any]:
    """Return the fields of `CompletionOut`. The stored JSON is sent as it is, unparsed."""
    return {
        "id": stored.public_id,
        "created": stored.created,
        "model": stored.model,
        "metadata": stored.metadata,
        "feedback": completions.get_feedback(stored),
        "request": orjson.Fragment(stored.request_json),
        "completion": orjson.Fragment(stored.completion_json),
    }


@router.post("/freeze", response={201: JobOut})
def freeze_completions(request: Request, body: CompletionsFreezeIn) -> Job:
    """Make a dataset version of those that meet the conditions. A project can take its tasks from that."""
    return submit_freeze_job(body.name, MetadataFilter.parse(dict(body)), request.user, body.test_set)
