"""Stored files and directories, on local disk or in S3. A key is written once and never changes."""

import os
import shutil
import uuid
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, TYPE_CHECKING

from django.core.files import File
from django.core.files.storage import FileSystemStorage, default_storage, storages

if TYPE_CHECKING:
    from inference.protocol import ModelSource

_PARTIAL = ".writing"


def is_local() -> bool:
    return isinstance(storages["default"], FileSystemStorage)


def store(path: Path, prefix: str) -> str:
    """Copy a file or a directory into storage and return its new key. Save the key in a row only afterwards."""
    directory = f"{prefix}/{uuid.uuid4().hex}"
    members = [path] if path.is_file() else sorted(member for member in path.rglob("*") if member.is_file())
    root = path.parent if path.is_file() else path
    for member in members:
        with member.open("rb") as content:
            write(f"{directory}/{member.relative_to(root).as_posix()}", content)
    return f"{directory}/{path.name}" if path.is_file() else directory


def store_upload(upload: File, prefix: str = "uploads") -> str:
    """Keep an uploaded file, under its own name, for a worker to read. Those under `uploads` go after a week."""
    name = default_storage.get_valid_name(Path(upload.name or "upload").name[-120:])
    upload.seek(0)
    return write(f"{prefix}/{uuid.uuid4().hex}/{name}", upload)


def write(key: str, content: IO[bytes] | File) -> str:
    """The file appears whole or not at all."""
    if not is_local():
        return default_storage.save(key, content if isinstance(content, File) else File(content))
    target = Path(default_storage.path(key))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(target.name + _PARTIAL)
    try:
        with partial.open("wb") as file:
            shutil.copyfileobj(content, file, 2**20)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return key


def get_source(key: str) -> "ModelSource":
    """Return the `ModelSource` from which a process with no database, perhaps on another machine, reads `key`."""
    from inference.protocol import ModelSource

    if is_local():
        return ModelSource(location=default_storage.path(key))
    urls = {name.removeprefix(f"{key}/"): default_storage.url(name) for name in _list_members(key)}
    return ModelSource(location=key, files=urls or {key.rpartition("/")[2]: default_storage.url(key)})


def get_local_path(key: str) -> Path:
    """Return the path of the stored file or directory `key` on this machine, for reading only."""
    if is_local():
        return Path(default_storage.path(key))
    from inference.sources import fetch

    return fetch(get_source(key))


def walk(key: str = "") -> Iterator[str]:
    """The key of every file below a directory."""
    try:
        directories, names = default_storage.listdir(key)
    except (FileNotFoundError, NotADirectoryError):
        return
    prefix = f"{key}/" if key else ""
    yield from (prefix + name for name in names if not name.endswith(_PARTIAL))
    for directory in directories:
        yield from walk(prefix + directory)


@lru_cache(maxsize=1024)
def _list_members(key: str) -> list[str]:
    return list(walk(key))


def delete(key: str) -> None:
    """Remove a file, or a directory with all that is in it."""
    if not key:
        return
    if is_local() and Path(default_storage.path(key)).is_dir():
        shutil.rmtree(default_storage.path(key))
        return
    for name in [*walk(key), key]:
        default_storage.delete(name)
    if not is_local():
        from inference import file_cache

        file_cache.remove_entries(lambda cached_key: f"{cached_key}/".startswith(f"{key}/"))


def purge_cache() -> None:
    """Remove this machine's copies of the files that any machine has deleted from S3."""
    if is_local():
        return
    from inference import file_cache

    file_cache.remove_entries(lambda key: not (default_storage.exists(key) or any(walk(key))))
    file_cache.enforce_limits()


def delete_upload(key: str) -> None:
    """Remove a file that `store` or `store_upload` made, with the directory that was made for it."""
    delete(key.rpartition("/")[0])
