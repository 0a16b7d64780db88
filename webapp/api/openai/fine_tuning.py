import secrets
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

from django.db import transaction
from django.http import HttpResponse, JsonResponse
from django.utils.text import slugify
from ninja import Field, Query

from inference.errors import Refused
from inference.wire.errors import BadParameter
from webapp.accounts.access import Request
from webapp.api.models import FineTuningJob, generate_id
from webapp.api.openai import files, lists
from webapp.api.options import FineTuningFilesJob
from webapp.api.routing import Body, Router, recover_with
from webapp.catalog import actions as catalog
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job, Line, Metric
from webapp.tuning import actions as tuning
from webapp.tuning import checks

router = Router()
Auto = Literal["auto"] | None
METHODS = {"supervised": "sft", "dpo": "dpo"}
STATUSES = {"done": "succeeded"}  # The others have the same names.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Hyperparameters(Body):
    n_epochs: int | Auto = "auto"
    batch_size: int | Auto = "auto"
    learning_rate_multiplier: Annotated[float, Field(gt=0, le=100)] | Auto = "auto"


class DpoHyperparameters(Hyperparameters):
    beta: float | Auto = "auto"


class Supervised(Body):
    hyperparameters: Hyperparameters = Hyperparameters()


class DpoRequest(Body):
    hyperparameters: DpoHyperparameters = DpoHyperparameters()


class MethodRequest(Body):
    type: Literal["supervised", "dpo"]
    supervised: Supervised = Supervised()
    dpo: DpoRequest = DpoRequest()


class FineTuningIn(Body):
    model: str
    training_file: str
    validation_file: str | None = None
    method: MethodRequest | None = None
    hyperparameters: Hyperparameters | None = Field(None, description="The older way to give those of `supervised`.")
    suffix: str | None = Field(None, max_length=64)
    seed: int | None = None
    metadata: lists.Metadata | None = None
    integrations: list[Any] | None = Field(None, max_length=0)


def _find(job_id: str) -> FineTuningJob:
    return lists.find(FineTuningJob.objects.select_related("importing"), job_id)


def _describe(fine_tuning: FineTuningJob) -> dict[str, Any]:
    first, job = fine_tuning.importing, fine_tuning.list_jobs()[-1]
    if first.status != Job.Status.DONE:
        job = first
    if job.active and job.cancel_requested:
        status = "cancelled"
    else:
        status = "validating_files" if first.active else STATUSES.get(job.status, job.status)
    error = {"code": "invalid_training_file", "param": "training_file"} if job is first else {"code": "training_failed"}
    finish = datetime.now(UTC).timestamp() + job.seconds_left if job.seconds_left and job is not first else None
    return fine_tuning.request | {
        "id": fine_tuning.public_id,
        "object": "fine_tuning.job",
        "created_at": int(first.created.timestamp()),
        "status": status,
        "error": {"message": job.error, "param": None} | error if status == "failed" else None,
        "fine_tuned_model": job.result.get("model"),
        "finished_at": job.finished and int(job.finished.timestamp()),
        "estimated_finish": finish and int(finish),
        "trained_tokens": job.result.get("tokens"),
        "organization_id": "whetstone",
        "result_files": [],
        "integrations": [],
        "whetstone_job": job.pk,
    }


def _describe_queued_job(job: Job) -> HttpResponse:
    return JsonResponse(_describe(FineTuningJob.objects.get(importing=job)))


@router.post("")
@recover_with(_describe_queued_job)
def create_fine_tuning_job(request: Request, body: FineTuningIn) -> dict[str, Any]:
    """Every example of the training file is trained on. Held-out scores need a validation file."""
    if body.method and body.hyperparameters:
        raise BadParameter("hyperparameters", "With 'method', the hyperparameters go inside it.")
    kind = body.method.type if body.method else "supervised"
    hyperparameters = (
        getattr(body.method, kind).hyperparameters if body.method else body.hyperparameters or Hyperparameters()
    )
    method, chosen = METHODS[kind], {name: value for name, value in hyperparameters if value not in ("auto", None)}
    options: dict[str, Any] = {"epochs": chosen.get("n_epochs"), "seed": body.seed, "held_out": 0}
    options |= {"batch_size": chosen.get("batch_size"), "beta": chosen.get("beta")}

    base = catalog.find_model(body.model).get_lineage()[-1].name
    name = ":".join(filter(None, ["ft", base[:45], slugify(body.suffix or "")[:40], secrets.token_hex(4)]))
    recipe = tuning.build_recipe(method, name, body.model, [], **options)
    checks.find_models(recipe)
    for file_id in filter(None, [body.training_file, body.validation_file]):
        files.find(file_id)

    fields = body.model_dump(include={"model", "training_file", "validation_file"})
    multiplier = chosen.get("learning_rate_multiplier", 1)
    job_options = FineTuningFilesJob(
        **fields, method=method, name=name, options=options, learning_rate_multiplier=multiplier
    )
    fields |= {
        "seed": recipe.settings.seed,
        "metadata": body.metadata,
        "user_provided_suffix": body.suffix,
        "hyperparameters": hyperparameters.model_dump(exclude={"beta"}),
        "method": {"type": kind, kind: {"hyperparameters": hyperparameters.model_dump()}},
    }
    with transaction.atomic():
        job = jobs.submit("fine-tuning-files", f"Read the files for {name}", job_options, user=request.user)
        return _describe(FineTuningJob.objects.create(public_id=generate_id("ftjob"), importing=job, request=fields))


@router.get("")
def list_fine_tuning_jobs(request: Request, cursor: Query[lists.Cursor]) -> dict[str, Any]:
    """Newest first. `?metadata[key]=value` filters them."""
    required_metadata = lists.parse_metadata_filter(request).items()
    rows = lists.filter_after_cursor(FineTuningJob.objects.select_related("importing"), cursor, "desc")
    matching = (item for item in rows if required_metadata <= (item.request["metadata"] or {}).items())
    return lists.list_object(map(_describe, matching), cursor.limit)


@router.get("/{job_id}")
def get_fine_tuning_job(request: Request, job_id: str) -> dict[str, Any]:
    return _describe(_find(job_id))


@router.post("/{job_id}/cancel")
def cancel_fine_tuning_job(request: Request, job_id: str) -> dict[str, Any]:
    fine_tuning = _find(job_id)
    active = [job for job in fine_tuning.list_jobs() if job.active]
    if not active:
        raise Refused(f"{job_id} has already ended.")
    for job in active:
        jobs.cancel(job)
    return _describe(_find(job_id))


@router.get("/{job_id}/events")
def list_fine_tuning_events(request: Request, job_id: str, cursor: Query[lists.Cursor]) -> dict[str, Any]:
    """The jobs' log lines and each step's metrics, newest first."""
    until = datetime.now(UTC)
    if cursor.after:
        try:
            until = _EPOCH + timedelta(microseconds=int(cursor.after.split("-")[1], 16))
        except (IndexError, ValueError, OverflowError):
            raise BadParameter("after", "Invalid 'after': it is not the id of an event.") from None
    events = sorted(_iter_events(_find(job_id), until), key=lambda event: event["id"], reverse=True)
    return lists.list_object((item for item in events if not cursor.after or item["id"] < cursor.after), cursor.limit)


def _iter_events(fine_tuning: FineTuningJob, until: datetime) -> Iterator[dict[str, Any]]:
    """Enough of the latest ones up to `until` to fill a page."""
    chain, described = fine_tuning.list_jobs(), _describe(fine_tuning)
    last, enough = chain[-1], lists.MAX_PAGE + 2
    yield _build_event(chain[0].created, "created", f"Created fine-tuning job: {fine_tuning}")
    for line in Line.objects.filter(job__in=chain, at__lte=until).order_by("-pk")[:enough]:
        yield _build_event(line.at, f"line{line.pk}", line.text, "warn" if line.text.startswith("Skipped") else "info")
    for metric in Metric.objects.filter(job=last, at__lte=until, values__has_key="loss").order_by("-at")[:enough]:
        total, loss = int(last.total), metric.values["loss"]
        event = _build_event(metric.at, f"step{metric.step}", f"Step {metric.step}/{total}: training loss={loss:.2f}")
        data = metric.values | {"step": metric.step, "total_steps": total, "train_loss": loss}
        yield event | {"type": "metrics", "data": data}
    if last.finished:
        if model := described["fine_tuned_model"]:
            yield _build_event(last.finished, "0model", f"New fine-tuned model created: {model}")
            yield _build_event(last.finished, "1end", "The job has successfully completed")
        elif error := described["error"]:
            yield _build_event(last.finished, "end", error["message"], "error")
        elif described["status"] == "cancelled":
            yield _build_event(last.finished, "end", "The job was cancelled")


def _build_event(at: datetime, name: str, message: str, level: str = "info") -> dict[str, Any]:
    return {
        "id": f"ftevent-{(at - _EPOCH) // timedelta(microseconds=1):014x}-{name}",
        "object": "fine_tuning.job.event",
        "created_at": int(at.timestamp()),
        "level": level,
        "message": message,
        "type": "message",
        "data": {},
    }
