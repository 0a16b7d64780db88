"""Carrying out a request once, however often it arrives: a double click, a reload or a client's retry.

The first arrival inserts a `Receipt` under the request's key and stores its response there. Later arrivals wait for
that response and get it too. A request that fails leaves no receipt, so it can be tried again, unless it has
queued a job: that is recorded in the job's own transaction, and a retry is then answered with the job.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.utils import timezone
from django.utils.crypto import salted_hmac
from django.utils.deprecation import MiddlewareMixin

from inference.errors import Refused
from webapp.accounts.keys import hash_token
from webapp.accounts.models import Receipt, User
from webapp.http.error_pages import render_error
from webapp.http.forms import SUBMISSION_FIELD
from webapp.storage.pool import release_connection

LIFETIME = timedelta(days=1)
LEASE = timedelta(seconds=20)  # of a request in progress. It lapses if the process dies, and a retry then takes over.
WAIT_SECONDS = 30
REPLAYED = "Idempotent-Replayed"

_in_progress: set[int] = set()  # this process's receipts
_current_receipt_id: ContextVar[int | None] = ContextVar("current_receipt_id", default=None)


class IdempotencyConflictError(Refused):
    status = 409
    code = "idempotency_conflict"


def compute_fingerprint(request: HttpRequest) -> str:
    """Equal for requests with equal content, whatever their multipart boundary and CSRF token."""
    parts = b"".join(hashlib.sha256(part).digest() for part in _iter_content(request))
    return salted_hmac(__name__, parts, algorithm="sha256").hexdigest()  # Keyed, since a form may hold a password.


def _iter_content(request: HttpRequest) -> Iterator[bytes]:
    yield f"{request.method} {request.get_full_path()}".encode()
    if request.content_type not in ("multipart/form-data", "application/x-www-form-urlencoded"):
        yield request.body
        return
    yield repr([field for field in request.POST.lists() if field[0] != "csrfmiddlewaretoken"]).encode()
    for name in request.FILES:
        for upload in request.FILES.getlist(name):
            yield repr((name, upload.name)).encode()
            yield from upload.chunks()
            upload.seek(0)


def claim(
    user: User, key: str | None, content: str, respond_with_job: Callable[[int], HttpResponse] | None = None
) -> Receipt | HttpResponse:
    """Return a receipt to complete if this is the first request with `key`, and otherwise the first one's response.

    `content` is the request's fingerprint, which stands in for a missing key. `respond_with_job` builds the response
    from a job's id, for a first request that queued the job but could not store its response.
    """
    identity = {"user": user, "key": hash_token(key) if key else content, "keyless": not key}
    deadline = time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline:
        existing = Receipt.objects.filter(**identity).first()
        if existing is None:
            try:
                with transaction.atomic():
                    receipt = Receipt.objects.create(**identity, fingerprint=content, expires=timezone.now() + LEASE)
            except IntegrityError:
                continue
            _in_progress.add(receipt.pk)
            _current_receipt_id.set(receipt.pk)
            return receipt
        has_expired = existing.expires < timezone.now()
        if has_expired and _select_expired().filter(pk=existing.pk).delete()[0]:
            continue
        if existing.fingerprint != content:
            raise IdempotencyConflictError("That Idempotency-Key was used for a different request.")
        if existing.response is not None:
            return _mark_replayed(HttpResponse(**existing.response))
        if has_expired and existing.job_id and respond_with_job:
            return _mark_replayed(respond_with_job(existing.job_id))
        release_connection()
        time.sleep(0.1)
    raise IdempotencyConflictError("The same request is still being carried out. Look again in a moment.")


def _mark_replayed(response: HttpResponse) -> HttpResponse:
    response[REPLAYED] = "true"
    return response


def record_job(job_id: int) -> None:
    """Link the current request's receipt, if any, to a job. Call it in the transaction that creates the job."""
    receipt_id = _current_receipt_id.get()
    if receipt_id in _in_progress:
        Receipt.objects.filter(pk=receipt_id, job_id=None).update(job_id=job_id)


def complete_receipt(receipt: Receipt, response: HttpResponseBase | None, lifetime: timedelta = LIFETIME) -> None:
    """Store `response` for later arrivals. With None, they are carried out afresh unless a job has been queued."""
    stop_renewing(receipt)
    row = Receipt.objects.filter(pk=receipt.pk, response__isnull=True)
    if not isinstance(response, HttpResponse):
        row.filter(job_id=None).delete()
        row.update(expires=timezone.now())
        return
    headers = {name: response[name] for name in ("Content-Type", "Location") if name in response}
    stored = {"status": response.status_code, "content": response.text, "headers": headers}
    row.update(response=stored, expires=timezone.now() + lifetime)


def stop_renewing(receipt: Receipt) -> None:
    _in_progress.discard(receipt.pk)


def _select_expired() -> QuerySet[Receipt]:
    """A receipt with a job and no response outlives its lease by LIFETIME, as the response would have."""
    now = timezone.now()
    has_only_job = Q(response__isnull=True, job_id__isnull=False, expires__gt=now - LIFETIME)
    return Receipt.objects.filter(expires__lt=now).exclude(has_only_job)


def delete_expired_receipts() -> None:
    _select_expired().delete()


def renew_leases() -> None:
    if receipt_ids := _in_progress.copy():
        Receipt.objects.filter(pk__in=receipt_ids, response__isnull=True).update(expires=timezone.now() + LEASE)


def delete_keyless_receipts(user_id: int, **filters: str) -> None:
    """Forget the completed requests that had no key, so that none of them is replayed after another change."""
    Receipt.objects.filter(user=user_id, keyless=True, response__isnull=False, **filters).delete()


class IdempotencyMiddleware(MiddlewareMixin):
    """A form that is posted again, from the same view of its page and with the same content, is not acted on again.

    `{% csrf_token %}` puts the key in every form. Views redirect when they have acted, so only redirects are kept.
    """

    def process_view(self, request: HttpRequest, view: Any, args: Any, kwargs: Any) -> HttpResponse | None:
        is_form = request.method == "POST" and not getattr(view, "csrf_exempt", False)
        if not (is_form and SUBMISSION_FIELD in request.POST and isinstance(request.user, User)):
            return None
        content = compute_fingerprint(request)
        try:
            claimed = claim(request.user, content, content, partial(redirect, "jobs:detail"))
        except IdempotencyConflictError as error:
            return render_error(request, str(error), error.status)
        if isinstance(claimed, HttpResponse):
            return claimed
        request.META["whetstone.receipt"] = claimed
        return None

    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        if receipt := request.META.get("whetstone.receipt"):
            complete_receipt(receipt, response if response.status_code in (302, 303) else None)
            delete_keyless_receipts(receipt.user_id)
        return response
