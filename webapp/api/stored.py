"""Stored completions: keeping them, taking feedback on them, and selecting them for a dataset."""

from collections.abc import Iterator, Mapping
from datetime import date, datetime, time
from typing import TYPE_CHECKING, Any

import orjson
from django.db import transaction
from django.db.models import Q, QuerySet
from django.http import HttpResponse
from django.utils import timezone

from inference.errors import Refused
from inference.passages import split_passages
from training.records import Response
from webapp.accounts import idempotency
from webapp.accounts.models import Receipt, User
from webapp.api import storage_quota
from webapp.api.models import DeletedCompletion, Rating, StoredCompletion, Tag
from webapp.api.stored_lists import iter_oldest_first
from webapp.catalog.models import Revision
from webapp.storage.search_terms import normalize_text

if TYPE_CHECKING:
    from inference.protocol import Completion

PROMPT_CHARACTERS = 2000
WITHOUT_FEEDBACK = Q(rating="", correction="")
FEEDBACK = {
    "any": ~WITHOUT_FEEDBACK,
    "up": Q(rating=Rating.UP),
    "down": Q(rating=Rating.DOWN),
    "corrected": ~Q(correction=""),
    "none": WITHOUT_FEEDBACK,
}


def store_completion(
    user: User,
    request: dict[str, Any],
    completion: dict[str, Any],
    revision: Revision | None = None,
    receipt: Receipt | None = None,
) -> None:
    """Store a request body that has been validated, with the `chat.completion` object that answered it.

    `receipt` is completed with its id in the same transaction.
    """
    metadata = request.pop("metadata", None) or {}
    user_messages = [message.get("content") or "" for message in request["messages"] if message["role"] == "user"]
    prompt = user_messages[-1] if user_messages else ""
    if isinstance(prompt, list):
        prompt = "\n".join(part["text"] for part in prompt)
    prompt = _replace_nul(split_passages(prompt)[1][:PROMPT_CHARACTERS])
    request_json, completion_json = orjson.dumps(request), orjson.dumps(completion)
    size = len(request_json) + len(completion_json)
    fields = {
        "public_id": completion["id"],
        "model": completion["model"],
        "prompt": prompt,
        "search_text": normalize_text(prompt),
        "size": size,
        "request_json": request_json.decode(),
        "completion_json": completion_json.decode(),
    }
    with transaction.atomic():
        # The account may have been erased while the answer was being written.
        if User.objects.select_for_update(no_key=True).filter(pk=user.pk, is_active=True).exists():
            revision = revision and Revision.objects.filter(pk=revision.pk).first()  # So may the deployment.
            set_metadata(StoredCompletion.objects.create(user=user, revision=revision, **fields), metadata)
            storage_quota.add_usage(user, size)
            if receipt:
                idempotency.complete_receipt(receipt, HttpResponse(completion["id"]))


@transaction.atomic
def delete_completion(stored: StoredCompletion) -> None:
    DeletedCompletion.objects.get_or_create(public_id=stored.public_id, defaults={"position": stored.pk})
    stored.delete()


@transaction.atomic
def store_shadow_reply(completion_id: str, revision: Revision, reply: "Completion") -> None:
    """Add a candidate's `reply` to the stored completion whose request it answers, if both still exist."""
    from webapp.api.records import list_responses  # It loads pydantic, which light commands do without.

    stored = StoredCompletion.objects.filter(public_id=completion_id).first()
    if stored is None or not Revision.objects.filter(pk=revision.pk).exists():
        return
    shadow = Response(
        reply.text,
        complete=reply.finish.complete,
        model=revision.model_name,
        reasoning=reply.reasoning,
        tool_calls=reply.finish.tool_calls,
    )
    (text, calls), (shadow_text, shadow_calls) = list_responses(stored)[0].answer, shadow.answer
    StoredCompletion.objects.filter(pk=stored.pk).update(
        shadow_revision=revision,
        shadow_json=orjson.dumps(shadow).decode(),
        shadow_agrees=text.split() == shadow_text.split() and calls == shadow_calls,
    )


@transaction.atomic
def set_metadata(stored: StoredCompletion, metadata: Mapping[str, str]) -> None:
    stored.tags.all().delete()
    Tag.objects.bulk_create(
        Tag(completion=stored, key=_replace_nul(k), value=_replace_nul(v)) for k, v in metadata.items()
    )


def set_feedback(stored: StoredCompletion, choice: int, rating: str, correction: str) -> None:
    """Replaces earlier feedback. With no rating and no correction, it is withdrawn."""
    if not 0 <= choice < len(stored.completion["choices"]):
        raise Refused(f"{stored} has no choice with the index {choice}.")
    stored.choice, stored.rating, stored.correction = choice, rating, correction
    if correction and correction.strip() in ("", (stored.answer["content"] or "").strip()):
        raise Refused("A correction must be a different answer. To approve of this one, rate it up.")
    StoredCompletion.objects.filter(pk=stored.pk).update(choice=choice, rating=rating, correction=correction)


def select(
    *,
    model: str = "",
    metadata: Mapping[str, str] | None = None,
    feedback: str = "",
    text: str = "",
    since: date | None = None,
    until: date | None = None,
) -> QuerySet[StoredCompletion]:
    """Everybody's completions that meet all the conditions given, newest first. Both dates are inclusive."""
    selected = StoredCompletion.objects.all()
    if text:
        selected = selected.filter(search_text__contains=normalize_text(text))
    if since and since > date.min:
        selected = selected.filter(created__gte=timezone.make_aware(datetime.combine(since, time.min)))
    if until and until < date.max:
        selected = selected.filter(created__lte=timezone.make_aware(datetime.combine(until, time.max)))
    if model:
        selected = selected.filter(Q(model=model) | Q(revision__in=Revision.objects.filter(deployment__name=model)))
    for key, value in (metadata or {}).items():
        selected = selected.filter(tags__key=key, tags__value=value)
    return selected.filter(FEEDBACK[feedback] if feedback else Q()).prefetch_related("tags").order_by("-pk")


def get_feedback(stored: StoredCompletion) -> dict[str, Any] | None:
    if not (stored.rating or stored.correction):
        return None
    return {"index": stored.choice, "rating": stored.rating or None, "correction": stored.correction or None}


def describe(stored: StoredCompletion) -> dict[str, Any]:
    """OpenAI's object, with our `feedback`."""
    return stored.completion | {"metadata": stored.metadata, "feedback": get_feedback(stored)}


def export(user: User) -> Iterator[dict[str, Any]]:
    for stored in iter_oldest_first(select().filter(user=user)):
        yield describe(stored) | {"request": stored.request}


def erase(user: User) -> None:
    user_completions = StoredCompletion.objects.filter(user=user)
    while batch := list(user_completions.values_list("pk", flat=True)[:200]):
        user_completions.filter(pk__in=batch).only("pk").delete()


def _replace_nul(text: str) -> str:
    return text.replace("\0", "\ufffd")
