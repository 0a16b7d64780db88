from typing import Any

from django.core.files.storage import default_storage
from django.db.models import QuerySet
from ninja import Field, Schema

from evaluation import sources
from inference.errors import NotFound
from webapp.accounts.access import Request
from webapp.api.openai import files
from webapp.api.routing import JobOut, Router
from webapp.catalog import actions as catalog
from webapp.evals import actions, data, exports, planning, suites
from webapp.evals.models import Evaluation, Item
from webapp.evals.options import EvaluationOptions, SuiteOptions
from webapp.jobs.models import Job

router = Router()


class EvaluationIn(EvaluationOptions):
    files: list[str] = Field([], max_length=sources.MAX_FILES, description="Ids from /v1/files, in place of the hub.")


class EvaluationOut(Schema):
    id: int
    model: str = Field(alias="model.name")
    task: str = Field(alias="settings.task")
    job: int = Field(alias="job_id")
    error: str
    result: dict[str, Any] | None = Field(description="As `eval --json` prints it, without the items.")

    resolve_result = staticmethod(lambda run: exports.serialize_summary(run) if run.summary else None)


class ItemOut(Schema):
    position: int
    score: float
    contaminated: bool
    content: dict[str, Any]


def _find(pk: int) -> Evaluation:
    if evaluation := Evaluation.objects.filter(pk=pk).first():
        return evaluation
    raise NotFound(f"There is no evaluation {pk}.")


@router.get("", response=list[EvaluationOut])
def list_evaluations(request: Request, model: str = "", job: int | None = None) -> QuerySet[Evaluation]:
    """Newest first."""
    filters = {name: value for name, value in {"model__name": model, "job": job}.items() if value}
    return Evaluation.objects.filter(**filters).select_related("model", "baseline__model")


@router.post("", response={201: JobOut})
def start_evaluation(request: Request, body: EvaluationIn) -> Job:
    """One job runs the task on each of the models. `?job=` lists its evaluations."""
    uploads = list(map(files.find, body.files))
    names = [upload.stored.rpartition("/")[2] for upload in uploads]
    planned = planning.plan_options(body, data.describe_uploads(names, sum(upload.size for upload in uploads)))
    contents = ((name, default_storage.open(upload.stored)) for name, upload in zip(names, uploads, strict=True))
    return actions.start_evaluations(planned, contents, request.user)[0].job


@router.post("/suites", response={201: JobOut})
def start_suite(request: Request, body: SuiteOptions) -> Job:
    """Compare a model with a baseline, by default its parent, on a set of benchmarks."""
    name = catalog.find_model(body.model).name
    return suites.submit_after(name, request.user, None, body.suite, body.baseline, body.margin)


@router.get("/{int:evaluation}", response=EvaluationOut)
def get_evaluation(request: Request, evaluation: int) -> Evaluation:
    return _find(evaluation)


@router.get("/{int:evaluation}/items", response=list[ItemOut])
def list_evaluation_items(request: Request, evaluation: int) -> QuerySet[Item]:
    return _find(evaluation).items.all()


@router.delete("/{int:evaluation}", response={204: None})
def delete_evaluation(request: Request, evaluation: int) -> None:
    actions.delete_evaluation(_find(evaluation))
