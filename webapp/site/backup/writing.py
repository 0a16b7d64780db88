"""Taking a consistent backup while the server runs."""

import base64
import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from django.apps import apps
from django.conf import settings
from django.core.files.storage import default_storage
from django.db import connection
from django.db.models import Model
from django.utils import timezone

from inference.errors import Refused
from webapp.runtime.commands import Progress
from webapp.site.backup import layout
from webapp.storage import files, schema

_MODEL_CONFIGS = ("config.json", "adapter_config.json")  # A directory with one of these needs weights too.


def create_backup(target: Path, progress: Progress) -> dict[str, Any]:
    """Write the backup, readable by its owner alone, and return its manifest."""
    if target.exists():
        raise Refused(f"{target} exists already. Choose another name.")
    if not target.parent.is_dir():
        raise Refused(f"There is no directory {target.parent}.")
    with (
        _open_atomically(target) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        return _fill(archive, progress)


@contextmanager
def _open_atomically(target: Path) -> Iterator[IO[bytes]]:
    """A file that has no name until it is complete, so that a killed backup leaves nothing.

    Where the file system cannot do that, the draft has a visible name, and the next backup replaces it.
    """
    partial = target.with_name(f"{target.name}.partial")
    try:
        descriptor, source = os.open(target.parent, os.O_TMPFILE | os.O_WRONLY, 0o600), None
    except (AttributeError, OSError):
        partial.unlink(missing_ok=True)
        descriptor, source = os.open(partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), partial
    try:
        with open(descriptor, "wb") as draft:
            yield draft
            draft.flush()
            os.fsync(descriptor)
            if source:
                source.rename(target)
            else:  # `src_dir_fd` makes Python call linkat, which can follow the link. An absolute path ignores it.
                os.link(f"/proc/self/fd/{descriptor}", target, src_dir_fd=descriptor, follow_symlinks=True)
    finally:
        if source:
            source.unlink(missing_ok=True)


def _fill(archive: zipfile.ZipFile, progress: Progress) -> dict[str, Any]:
    # Files never change, are written before the rows that name them, and are deleted after them. So copying them
    # both before and just after the snapshot begins gets those that it names.
    copied: set[str] = set()
    _copy_files(archive, copied, progress)
    with _begin_snapshot():
        migrations = sorted(schema.list_applied_migrations())
        _copy_files(archive, copied, progress)
        _check_complete(copied)
        models, rows = layout.list_backup_models(apps), {}
        for done, model in enumerate(models):
            progress(done, len(models), "Copying the database")
            rows[model._meta.label_lower] = _copy_table(archive, model)
    if (secret := settings.HOME / layout.SECRET).exists():
        archive.write(secret, layout.SECRET)
    created_at = timezone.now().isoformat()
    manifest = {
        "format": layout.FORMAT,
        "made": created_at,
        "migrations": migrations,
        "rows": rows,
        "files": len(copied),
    }
    archive.writestr(layout.MANIFEST, json.dumps(manifest, indent=1))
    return manifest


def _check_complete(copied: set[str]) -> None:
    """Every stored file or directory that a row depends on must be in the backup."""
    paths = list(map(PurePosixPath, copied))
    present = copied | {str(directory) for path in paths for directory in path.parents}
    with_weights = {directory for path in paths if path.suffix == ".safetensors" for directory in path.parents}
    present -= {str(path.parent) for path in paths if path.name in _MODEL_CONFIGS and path.parent not in with_weights}
    missing = [f"{owner} ({key})" for owner, key in layout.iter_referenced_files() if key not in present]
    if missing:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise Refused(
            f"No backup was made, because the stored files of {', '.join(missing[:5])}{more} are missing. "
            "Put them back, or delete what needs them. If it was deleted just now, try again."
        )


@contextmanager
def _begin_snapshot() -> Iterator[None]:
    """Not `atomic`, which on SQLite would take the write lock."""
    with connection.cursor() as cursor:
        cursor.execute("BEGIN DEFERRED" if connection.vendor == "sqlite" else "BEGIN ISOLATION LEVEL REPEATABLE READ")
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")


def _copy_files(archive: zipfile.ZipFile, copied: set[str], progress: Progress) -> None:
    keys = [key for key in files.walk() if key not in copied]
    for done, key in enumerate(keys):
        progress(done, len(keys), "Copying files")
        uncompressed = zipfile.ZipInfo(layout.FILES + key)  # Weights do not shrink.
        with suppress(FileNotFoundError), default_storage.open(key) as source:
            with archive.open(uncompressed, "w", force_zip64=True) as member:
                shutil.copyfileobj(source, member, 2**20)
            copied.add(key)


def _copy_table(archive: zipfile.ZipFile, model: type[Model]) -> int:
    columns = [field.attname for field in layout.list_backup_fields(model)]
    encode = json.JSONEncoder(default=_to_text, separators=(",", ":")).encode
    count = 0
    with archive.open(layout.get_table_path(model), "w", force_zip64=True) as member:
        member.write(f"{encode(columns)}\n".encode())
        for row in model._base_manager.order_by("pk").values_list(*columns).iterator(chunk_size=200):
            member.write(f"{encode(row)}\n".encode())
            count += 1
    return count


def _to_text(value: object) -> str:
    """The forms that `Field.to_python` reads back."""
    return base64.b64encode(value).decode() if isinstance(value, bytes | memoryview) else str(value)
