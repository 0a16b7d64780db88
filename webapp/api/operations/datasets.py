"""A dataset is named NAME for its latest version, or NAME@NUMBER."""

from datetime import datetime
from typing import Literal

from django.db.models import QuerySet
from django.http import HttpResponseBase
from ninja import Field, File, Form, Schema, UploadedFile
from pydantic import ValidationError

from inference.errors import Refused
from webapp.accounts.access import Request
from webapp.api.routing import Body, JobOut, Router, make_validation_error
from webapp.datasets import actions, test_sets, versions
from webapp.datasets.models import DatasetKind, Labels, SkippedRow, Version
from webapp.datasets.options import DeriveOptions, ImportJob, ReadingOptions
from webapp.datasets.uploads import Upload
from webapp.http.downloads import download
from webapp.jobs.models import Job
from webapp.storage import files

router = Router()


class DatasetOut(Schema):
    name: str
    version: int = Field(alias="number")
    kind: DatasetKind
    records: int
    pairs: int
    held_out: int
    labels: Labels
    is_test_set: bool
    content_hash: str
    sources: list[str]
    filters: list[str]
    created: datetime


class TestSetIn(Body):
    is_test_set: bool = True


class SkippedOut(Schema):
    row: int
    reason: str


@router.get("", response=list[DatasetOut])
def list_datasets(request: Request, name: str = "") -> QuerySet[Version]:
    """Every version, by name and then newest first."""
    published = Version.objects.published().defer("statistics")
    return published.filter(name=name) if name else published


@router.post("", response={201: JobOut})
def import_dataset(
    request: Request,
    name: Form[str],
    file: File[UploadedFile],
    labels: Form[Labels | None] = None,
    options: Form[str] = "{}",
) -> Job:
    """Import a file as the next version of `name`. `options` is a JSON object such as {"mapping": {"prompt": "q"}}."""
    versions.check_name(name)
    try:
        reading_options = ReadingOptions.model_validate_json(options)
    except ValidationError as error:
        raise make_validation_error(error.errors()[0], "options") from None
    upload = Upload([files.store_upload(file)], str(file.name), name)
    job_options = ImportJob.parse(
        {"name": name, "labels": labels and labels.value, "options": reading_options, "upload": upload}
    )
    return actions.submit_import(job_options, request.user)


@router.post("/{dataset}/derive", response={201: JobOut})
def derive_dataset(request: Request, dataset: str, body: DeriveOptions) -> Job:
    """Make the next version of the dataset in the path from others, as `dataset derive` does."""
    return actions.submit_derivation(dataset, body.to_derivation(), request.user)


@router.get("/{dataset}", response=DatasetOut)
def get_dataset(request: Request, dataset: str) -> Version:
    return versions.find(dataset)


@router.put("/{dataset}/test-set", response=DatasetOut)
def set_test_set(request: Request, dataset: str, body: TestSetIn) -> Version:
    """Make every version of the dataset a test set, which is scored whole and never trained on, or undo that."""
    version = versions.find(dataset)
    test_sets.set_test_set(version, body.is_test_set)
    return version


@router.get("/{dataset}/skipped", response=list[SkippedOut])
def list_skipped_rows(request: Request, dataset: str) -> QuerySet[SkippedRow]:
    """The rows of the imported file that gave no record."""
    return versions.find(dataset).skipped.order_by("pk")


@router.get("/{dataset}/export")
def export_dataset(
    request: Request,
    dataset: str,
    format: str = "rankings",
    split: Literal["all", "train", "held-out"] = "all",
    rows: str = "",
) -> HttpResponseBase:
    """The records, as `dataset export` writes them. The default format leaves nothing out."""
    version = versions.find(dataset)
    suffix, content_type = ("csv", "text/csv; charset=utf-8") if format == "csv" else ("jsonl", "application/jsonl")
    return download(actions.export(version, format, split, rows).iter_lines(), f"{version}.{suffix}", content_type)


@router.delete("/{dataset}", response={204: None})
def delete_dataset(request: Request, dataset: str) -> None:
    version = versions.find(dataset)
    if "@" not in dataset:  # A retry would delete the version before it.
        raise Refused(f"Name the version to delete, such as {version}.")
    actions.delete(version)
