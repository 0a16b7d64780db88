"""Taking an export for the job that imports it. Admins see jobs, so nothing of a chat goes into one."""

import zipfile

from django.core.files.uploadedfile import UploadedFile
from django.db.models import QuerySet

from inference.errors import Busy, Refused
from webapp.accounts.models import User
from webapp.chat import limits
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.storage import files

KIND = "import_chats"


def list_import_jobs(user: User) -> QuerySet[Job]:
    return Job.objects.filter(kind=KIND, user=user).order_by("-pk")


def submit(user: User, upload: UploadedFile) -> Job:
    from webapp.chat.transfer.options import ChatImportJob  # It loads pydantic, which start-up does without.

    if list_import_jobs(user).filter(status__in=Job.ACTIVE).exists():
        raise Busy("Your last import has not ended yet.")
    if not zipfile.is_zipfile(upload):
        check_size(upload.size or 0)
    upload.seek(0)
    upload.name = "chats.jsonl" if (upload.name or "").endswith(".jsonl") else "chats"
    return jobs.submit(KIND, "Import chats", ChatImportJob(file=files.store_upload(upload)), user=user)


def check_size(size: int) -> None:
    if size > limits.MAX_IMPORT_BYTES:
        raise Refused(f"That is {size >> 20:,} MB of chats, and the limit is {limits.MAX_IMPORT_BYTES >> 20:,} MB.")
