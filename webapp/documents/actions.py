"""Importing into and deleting collections, for pages, commands and the API alike."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from django.core.files import File
from django.db import transaction

from inference.errors import Busy, NotFound, Refused
from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog.models import Revision
from webapp.documents import archives
from webapp.documents.models import MAX_NAME_LENGTH, Collection, Document
from webapp.documents.writing import delete_documents
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.storage import files

if TYPE_CHECKING:
    from webapp.documents.options import ImportOptions

IMPORT_JOB_KIND = "collection-import"
NAME = re.compile(r"\w([\w .-]*[\w.-])?")


def find_collection(name: str) -> Collection:
    collection = Collection.objects.filter(name=name).first() if NAME.fullmatch(name) else None
    if collection is None:
        raise NotFound(f"There is no collection named {name[:MAX_NAME_LENGTH]!r}.")
    return collection


def list_collection_choices() -> list[tuple[str, str]]:
    return [(name, name) for name in Collection.objects.values_list("name", flat=True)]


def start_import(options: "ImportOptions", sources: Sequence[Path | File], user: User | None = None) -> Job:
    """Store `sources`, which are uploads or the paths of files and directories, and queue the job that imports them."""
    from webapp.documents.options import ImportJob

    _check_import(options, sources)
    uploads: list[tuple[str, str]] = []
    try:
        for source in sources:
            uploads.append(_store_source(source))
        with transaction.atomic():
            collection, _ = Collection.objects.select_for_update().get_or_create(name=options.name)
            _require_idle(collection)
            job_options = ImportJob(**options.model_dump(), uploads=uploads)
            job = jobs.submit(IMPORT_JOB_KIND, f"Import documents into {collection}", job_options, user=user)
            Collection.objects.filter(pk=collection.pk).update(job=job)
    except (Refused, OSError):
        for _, key in uploads:
            files.delete_upload(key)
        raise
    return job


def _check_import(options: "ImportOptions", sources: Sequence[Path | File]) -> None:
    from webapp.documents.options import EMBEDDING_KINDS, NO_ENCODER

    if len(options.name) > MAX_NAME_LENGTH or not NAME.fullmatch(options.name):
        raise Refused(
            f"A collection's name has up to {MAX_NAME_LENGTH} letters, digits, spaces, dots, hyphens and underscores, "
            "and starts with a letter or digit."
        )
    if options.encoder not in ("", NO_ENCODER) and catalog.find_model(options.encoder).kind not in EMBEDDING_KINDS:
        raise Refused(f"{options.encoder} is not an encoder. Add a sentence encoder to the catalog, and name that.")
    for source in sources:
        if isinstance(source, Path) and not (source.is_file() or source.is_dir()):
            raise NotFound(f"There is no file or directory at {source}.")
    if not sources and (options.replace or not (options.remove or options.encoder)):
        raise Refused("Give at least one file or directory to import.")
    if options.remove or not sources:
        current = find_collection(options.name).documents.filter(status=Document.Status.CURRENT)
        if missing := [path for path in options.remove if not current.filter(path=archives.clean_path(path)).exists()]:
            raise NotFound(f"{options.name} has no document {missing[0]!r}.")


def _store_source(source: Path | File) -> tuple[str, str]:
    """Return the name under which the job imports `source`, and its storage key."""
    if not isinstance(source, Path):
        return archives.clean_path(source.name or ""), files.store_upload(source)
    name = archives.clean_path(Path(os.path.abspath(source)).name)
    with tempfile.TemporaryDirectory() as directory:
        if source.is_dir():
            archives.pack_directory(source, archive_path := Path(directory, "directory.zip"))
            name, source = f"{name}.zip", archive_path
        else:
            archives.check_totals(1, source.stat().st_size)
        with source.open("rb") as content:
            return name, files.store_upload(File(content, "upload"))


def _require_idle(collection: Collection) -> None:
    if collection.job and collection.job.active:
        raise Busy(f"Job {collection.job.pk} is still importing into {collection}. Wait for it, or cancel it.")


def delete_collection(collection: Collection) -> None:
    _require_idle(collection)
    if revisions := Revision.objects.filter(collection=collection).select_related("deployment")[:3]:
        raise Refused(f"{collection} cannot be deleted, because it is used by {', '.join(map(str, revisions))}.")
    delete_documents(collection, Document.Status.values)
    Collection.objects.filter(pk=collection.pk).delete()
