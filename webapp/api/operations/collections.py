"""Collections of documents, named as in the `collection` command."""

from typing import Annotated

from django.db.models import QuerySet
from ninja import Field, File, Form, Schema, UploadedFile

from webapp.accounts.access import Request
from webapp.api.routing import JobOut, Router
from webapp.documents import actions
from webapp.documents.limits import MAX_SEARCH_RESULTS
from webapp.documents.models import Collection
from webapp.documents.options import ImportOptions
from webapp.documents.search import search_passages
from webapp.jobs.models import Job

router = Router()


class CollectionOut(Schema):
    name: str
    version: int
    documents: int = Field(alias="document_count")
    passages: int = Field(alias="passage_count")
    encoder: str | None = Field(None, alias="encoder.name")


class PassageOut(Schema):
    text: str
    source: str
    heading: str
    score: float


class SearchOut(Schema):
    results: list[PassageOut]


@router.get("", response=list[CollectionOut])
def list_collections(request: Request) -> QuerySet[Collection]:
    return Collection.objects.select_related("encoder")


@router.post("", response={201: JobOut})
def import_collection(request: Request, options: Form[ImportOptions], files: File[list[UploadedFile]] = []) -> Job:  # noqa: B006
    """Import files or ZIP files as the next version of the collection `name`, which is created if need be."""
    return actions.start_import(options, files, request.user)


@router.get("/{collection}", response=CollectionOut)
def get_collection(request: Request, collection: str) -> Collection:
    return actions.find_collection(collection)


@router.get("/{collection}/search", response=SearchOut)
def search_collection(
    request: Request, collection: str, query: str, limit: Annotated[int, Field(ge=1, le=MAX_SEARCH_RESULTS)] = 3
) -> dict[str, object]:
    """The passages that match `query`, best first."""
    results = search_passages(actions.find_collection(collection).pk, query, limit, str(request.user.pk))
    return {"results": [result.to_json() for result in results]}


@router.delete("/{collection}", response={204: None})
def delete_collection(request: Request, collection: str) -> None:
    actions.delete_collection(actions.find_collection(collection))
