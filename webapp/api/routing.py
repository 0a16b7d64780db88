"""What a module of API operations is written with: a router that checks the key and the role, and shared schemas."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import orjson
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from ninja import Field, Schema
from ninja.decorators import decorate_view
from ninja.pagination import LimitOffsetPagination, RouterPaginated
from pydantic import BaseModel, ConfigDict

from inference.errors import Refused
from inference.wire.errors import BadParameter, UnsupportedParameter
from webapp.accounts import audit, idempotency
from webapp.accounts.access import Request, Role
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job

View = Callable[..., HttpResponseBase]
Operation = TypeVar("Operation", bound=Callable[..., Any])
JobDescriber = Callable[[Job], HttpResponse]
RETRY_WINDOW = timedelta(minutes=10)


class Forbidden(Refused):
    status = 403
    code = "permission_denied"


class Paging(LimitOffsetPagination):
    class Input(Schema):
        limit: int = Field(100, ge=1, le=1000)
        offset: int = Field(0, ge=0, lt=2**31)


class Router(RouterPaginated):
    """An operation is for admins unless `@requires(Role.…)` says otherwise, and `request.user` is the key's owner.

    A `response=list[...]` is paged.
    """

    def add_api_operation(self, path: str, methods: list[str], view_func: Callable[..., Any], **options: Any) -> None:
        role = getattr(view_func, "required_role", Role.ADMIN)
        logged = getattr(view_func, "logged", True)
        options["operation_id"] = view_func.__name__
        options["openapi_extra"] = {"x-role": str(role)}
        returns_job = options.get("response") == {201: JobOut}
        describe_job = getattr(view_func, "describe_job", _respond_with_job if returns_job else _refuse_with_job)
        guard = partial(_guard_view, role, view_func.__name__ if logged else None, describe_job)
        super().add_api_operation(path, methods, decorate_view(guard)(view_func), **options)


def recover_with(describe_job: JobDescriber) -> Callable[[Operation], Operation]:
    """For an operation that queues a job and does not return `JobOut`: how to rebuild a lost response from the job."""

    def mark(operation: Operation) -> Operation:
        operation.__dict__["describe_job"] = describe_job
        return operation

    return mark


class Body(BaseModel):
    """A request's JSON. A misspelt field is refused, since ignoring it would run something else than was asked."""

    model_config = ConfigDict(extra="forbid")


class JobOut(Schema):
    id: int
    kind: str
    title: str
    status: Job.Status
    progress: float | None
    note: str
    error: str
    result: dict[str, Any]
    followers: list[int]

    @staticmethod
    def resolve_progress(job: Job) -> float | None:
        return 1 if job.status == Job.Status.DONE else job.done / job.total if job.total else None

    @staticmethod
    def resolve_note(job: Job) -> str:
        return jobs.describe_wait_reason(job) or job.note

    @staticmethod
    def resolve_result(job: Job) -> dict[str, Any]:
        return job.get_outcome()

    @staticmethod
    def resolve_followers(job: Job) -> list[int]:
        return [follower.pk for follower in job.followers.all()]


def make_validation_error(error: Mapping[str, Any], root_name: str) -> BadParameter:
    """The refusal for one of pydantic's errors.

    `root_name` names the value, for an error that has no place inside it.
    """
    name = ".".join(map(str, error["loc"])) or root_name
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return UnsupportedParameter(name, f"The parameter '{name}' is not supported.")
    return BadParameter(name, f"Invalid '{name}': {error['msg'].removeprefix('Value error, ')}.")


def _guard_view(role: str, log_as: str | None, describe_job: JobDescriber, run: View) -> View:
    def run_guarded(request: Request, **arguments: Any) -> HttpResponseBase:
        if not request.user.has_role(role):
            raise Forbidden(f"This is for {role}s, and the key's owner is {request.user.status_description}.")
        if request.method == "GET":
            return run(request, **arguments)
        target = audit.find_object_name(f"{request.path.removeprefix('/api')}/") if log_as else ""
        response = _run_once(request, partial(run, request, **arguments), describe_job)
        if log_as and response.status_code < 400 and idempotency.REPLAYED not in response:
            audit.record_request(request, request.user, f"api:{log_as}", target or _get_created_name(response))
        return response

    return run_guarded


def _get_created_name(response: HttpResponseBase) -> str:
    created = orjson.loads(response.content) if isinstance(response, HttpResponse) and response.content else {}
    return next((created[field] for field in ("title", "name", "filename", "model") if created.get(field)), "")


def _run_once(request: Request, run: Callable[[], HttpResponseBase], describe_job: JobDescriber) -> HttpResponseBase:
    """Answer a retry with the first response.

    A retry repeats an `Idempotency-Key`, or is marked as one by an SDK, which sends the same content and no key.
    """
    key, retry_count = request.headers.get("Idempotency-Key"), request.headers.get("X-Stainless-Retry-Count")
    if not key and retry_count is None:
        return run()
    content = idempotency.compute_fingerprint(request)
    if not key and retry_count == "0":
        idempotency.delete_keyless_receipts(request.user.pk, fingerprint=content)
    claimed = idempotency.claim(request.user, key, content, lambda job_id: describe_job(jobs.find_job(job_id)))
    if isinstance(claimed, HttpResponse):
        return claimed
    successful_response = None
    try:
        response = run()
        if response.status_code < 400:
            successful_response = response
        return response
    finally:
        idempotency.complete_receipt(claimed, successful_response, idempotency.LIFETIME if key else RETRY_WINDOW)


def _respond_with_job(job: Job) -> HttpResponse:
    return JsonResponse(JobOut.from_orm(job).model_dump(), status=201)


def _refuse_with_job(job: Job) -> HttpResponse:
    raise idempotency.IdempotencyConflictError(f"That request was carried out and queued job {job.pk}.")
