from datetime import datetime
from typing import Any, Literal

from django.db import transaction
from django.db.models import QuerySet
from ninja import Field, Schema

from inference.errors import NotFound, Refused
from webapp.accounts.access import Request
from webapp.api.routing import Body, JobOut, Router
from webapp.catalog import actions
from webapp.catalog.models import Kind, LanguageModel
from webapp.catalog.options import AddModelOptions
from webapp.jobs.models import Job

router = Router()


class ModelOut(Schema):
    name: str
    kind: Kind
    ready: bool = Field(alias="is_ready")
    problem: str
    published: bool
    archived: bool
    default: bool
    quantize: str
    system_prompt: str
    temperature: float | None
    parent: str | None = Field(None, alias="parent.name")
    method: str
    datasets: list[str]
    job: int | None = Field(alias="job_id")
    held_out: dict[str, Any]
    info: dict[str, Any]
    created: datetime

    resolve_datasets = staticmethod(lambda model: list(map(str, model.versions.all())))

    @staticmethod
    def resolve_default(model: LanguageModel, context: dict[str, Any]) -> bool:
        """The default is looked up once for a whole list."""
        if "default_model" not in context:
            context["default_model"] = actions.get_default_model()
        return model.published and model == context["default_model"]


class ModelChange(Body):
    published: bool | None = None
    archived: bool | None = None
    default: Literal[True] | None = None
    system_prompt: str | None = None


def find_any(name: str) -> LanguageModel:
    """Also one that is archived or not ready."""
    if language_model := LanguageModel.objects.filter(name=name).first():
        return language_model
    raise NotFound(f"There is no model called {name[:100]!r}.")


@router.get("", response=list[ModelOut])
def list_models(request: Request) -> QuerySet[LanguageModel]:
    return LanguageModel.objects.select_related("parent", "job").prefetch_related("versions")


@router.post("", response={201: JobOut})
def add_model(request: Request, body: AddModelOptions) -> Job | None:
    """The model can answer when the job is done."""
    return actions.add(**dict(body), user=request.user).job


@router.get("/{path:model}", response=ModelOut)
def get_model(request: Request, model: str) -> LanguageModel:
    return find_any(model)


@router.patch("/{path:model}", response=ModelOut)
@transaction.atomic
def change_model(request: Request, model: str, body: ModelChange) -> LanguageModel:
    language_model = find_any(model)
    if body.default and (body.archived or body.published is False):
        raise Refused("The default model is published and not archived.")
    if body.system_prompt is not None:
        actions.set_system_prompt(language_model, body.system_prompt)
    if body.archived is not None:
        actions.archive(language_model, body.archived)
    if body.published is not None:
        actions.publish(language_model, body.published)
    if body.default:
        actions.make_default(language_model, request.user)
    return language_model


@router.delete("/{path:model}", response={204: None})
def delete_model(request: Request, model: str) -> None:
    """Its benchmark results and its match go with it."""
    actions.delete(find_any(model))
