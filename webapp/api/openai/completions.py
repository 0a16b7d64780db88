"""A person's own stored completions."""

import re
from typing import Any

from django.http import HttpResponseBase
from ninja import Field, Query

from inference.errors import NotFound
from webapp.accounts.access import Request, Role, requires
from webapp.api import stored as completions
from webapp.api import stored_lists
from webapp.api.models import Rating, StoredCompletion
from webapp.api.openai import lists
from webapp.api.routing import Body, Router

router = Router()


class MetadataIn(Body):
    metadata: lists.Metadata | None


class FeedbackIn(Body):
    rating: Rating | None = None
    correction: str | None = Field(None, max_length=100_000, description="The answer that should have been given.")
    index: int = Field(0, description="Which of the completion's choices it is about.")


def _find(request: Request, completion_id: str) -> StoredCompletion:
    """The id of a stored response or message names its completion too."""
    completion_id = re.sub("^(resp|msg)_", "chatcmpl-", completion_id)
    return lists.find(StoredCompletion.objects.filter(user=request.user).defer("request_json"), completion_id)


@router.get("")
@requires(Role.USER)
def list_stored_completions(
    request: Request, cursor: Query[lists.Cursor], model: str = "", order: lists.Order = "asc"
) -> HttpResponseBase:
    """`?metadata[key]=value` filters them."""
    selected = completions.select(model=model, metadata=lists.parse_metadata_filter(request)).filter(user=request.user)
    selected = selected.defer("request_json", "shadow_json")
    selected = stored_lists.filter_after(selected, cursor.after, newest_first=order == "desc")
    limit = min(cursor.limit, lists.MAX_PAGE)
    return stored_lists.respond_with_page(selected, completions.describe, {"object": "list"}, "data", limit=limit)


@router.get("/{completion_id}")
@requires(Role.USER)
def get_stored_completion(request: Request, completion_id: str) -> dict[str, Any]:
    return completions.describe(_find(request, completion_id))


@router.post("/{completion_id}")
@requires(Role.USER)
def update_stored_completion(request: Request, completion_id: str, body: MetadataIn) -> dict[str, Any]:
    stored = _find(request, completion_id)
    completions.set_metadata(stored, body.metadata or {})
    return completions.describe(stored)


@router.delete("/{completion_id}")
@requires(Role.USER)
def delete_stored_completion(request: Request, completion_id: str) -> dict[str, Any]:
    completions.delete_completion(_find(request, completion_id))
    return {"id": completion_id, "object": "chat.completion.deleted", "deleted": True}


@router.get("/{completion_id}/messages")
@requires(Role.USER)
def list_stored_messages(
    request: Request, completion_id: str, cursor: Query[lists.Cursor], order: lists.Order = "asc"
) -> dict[str, Any]:
    sent = _find(request, completion_id).request["messages"]
    messages = [_format_message(message, f"{completion_id}-{index}") for index, message in enumerate(sent)]
    messages = messages if order == "asc" else messages[::-1]
    ids = ["", *(message["id"] for message in messages)]
    if cursor.after not in ids:
        raise NotFound(f"{completion_id} has no message with the id {cursor.after[:100]}.")
    return lists.list_object(messages[ids.index(cursor.after) :], cursor.limit)


def _format_message(message: dict[str, Any], message_id: str) -> dict[str, Any]:
    parts = message.get("content") if isinstance(message.get("content"), list) else None
    return message | {"id": message_id, "content": None if parts else message.get("content"), "content_parts": parts}


@router.post("/{completion_id}/feedback")
@requires(Role.USER)
def give_feedback(request: Request, completion_id: str, body: FeedbackIn) -> dict[str, Any]:
    """Not part of OpenAI's API. It replaces earlier feedback, so an empty object withdraws that."""
    stored = _find(request, completion_id)
    completions.set_feedback(stored, body.index, body.rating or "", body.correction or "")
    return completions.describe(stored)
