from datetime import timedelta
from typing import Any, Literal

from django.core.files.storage import default_storage
from django.http import HttpResponseBase
from django.utils import timezone
from ninja import File, Form, Query
from ninja import UploadedFile as Upload

from inference.errors import Refused
from webapp.accounts.access import Request
from webapp.api.models import UploadedFile, generate_id
from webapp.api.openai import lists
from webapp.api.routing import Router
from webapp.datasets import formats
from webapp.http.downloads import download_file
from webapp.storage import files

router = Router()


def describe(file: UploadedFile) -> dict[str, Any]:
    return {
        "id": file.public_id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created.timestamp()),
        "expires_at": file.expires and int(file.expires.timestamp()),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def find(file_id: str) -> UploadedFile:
    return lists.find(UploadedFile.objects.all(), file_id)


@router.post("")
def create_file(
    request: Request,
    file: File[Upload],
    purpose: Form[Literal["fine-tune", "evals"]],
    seconds: int | None = Form(None, alias="expires_after[seconds]", ge=3600, le=30 * 86400),
) -> dict[str, Any]:
    """A `fine-tune` file has any layout that datasets are imported from, and its first rows are checked at once."""
    key = files.store_upload(file, "api-files")
    try:
        if purpose == "fine-tune":
            formats.read(files.get_local_path(key), name=str(file.name)).preview()
    except Refused:
        files.delete_upload(key)
        raise
    expires = timezone.now() + timedelta(seconds=seconds) if seconds else None
    fields = {"filename": file.name, "purpose": purpose, "size": file.size, "stored": key, "expires": expires}
    return describe(UploadedFile.objects.create(public_id=generate_id("file"), **fields))


@router.get("")
def list_files(
    request: Request, cursor: Query[lists.Cursor], purpose: str = "", order: lists.Order = "desc"
) -> dict[str, Any]:
    uploads = UploadedFile.objects.filter(purpose=purpose) if purpose else UploadedFile.objects.all()
    uploads = lists.filter_after_cursor(uploads, cursor, order)
    return lists.list_object(map(describe, uploads[: lists.MAX_PAGE + 1]), cursor.limit)


@router.get("/{file_id}")
def get_file(request: Request, file_id: str) -> dict[str, Any]:
    return describe(find(file_id))


@router.get("/{file_id}/content")
def get_file_content(request: Request, file_id: str) -> HttpResponseBase:
    file = find(file_id)
    return download_file(default_storage.open(file.stored), file.filename, "application/octet-stream")


@router.delete("/{file_id}")
def delete_file(request: Request, file_id: str) -> dict[str, Any]:
    """The dataset that a job made from it stays."""
    find(file_id).delete()
    return {"id": file_id, "object": "file", "deleted": True}
