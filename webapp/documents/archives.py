"""The files of an import: packing a directory for a worker, and listing the files and ZIP members that it gets."""

import os
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from inference.errors import Refused
from webapp.documents import limits
from webapp.documents.conversion.formats import CONVERTERS, get_suffix

UTF8_NAME_FLAG, ENCRYPTED_FLAG = 0x800, 0x1


@dataclass(frozen=True)
class SourceFile:
    path: str  # its name in the collection
    size: int
    read: Callable[[], bytes]  # raises Refused with the reason


def is_hidden(name: str) -> bool:
    """Return whether a file or directory belongs to a tool: .git, macOS's resource forks, or Word's lock files."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def check_totals(file_count: int, byte_count: int) -> None:
    if file_count > limits.MAX_IMPORT_FILES:
        raise Refused(f"The import has more than the limit of {limits.MAX_IMPORT_FILES:,} files.")
    if byte_count > limits.MAX_IMPORT_BYTES:
        raise Refused(f"The import unpacks to more than the limit of {limits.MAX_IMPORT_BYTES >> 20:,} MB.")


def pack_directory(directory: Path, archive_path: Path) -> None:
    """Write a ZIP file whose members start with the directory's name. It holds no content that a job would skip."""
    directory = Path(os.path.abspath(directory))
    byte_count = 0
    with zipfile.ZipFile(archive_path, "w") as archive:
        for file_count, path in enumerate(_walk_files(directory), 1):
            content = b""
            if get_suffix(path.name) in CONVERTERS:
                with path.open("rb") as file:
                    content = file.read(min(path.stat().st_size, limits.MAX_FILE_BYTES + 1))
            byte_count += len(content)
            check_totals(file_count, byte_count)
            archive.writestr(clean_path(path.relative_to(directory.parent).as_posix()), content)


def _walk_files(directory: Path) -> Iterator[Path]:
    """An unreadable subdirectory raises OSError, since passing over it would remove its documents."""
    for path in sorted(directory.iterdir()):
        if is_hidden(path.name):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk_files(path)


def clean_path(name: str) -> str:
    """Return a relative path that a database can store, spelled the same whichever system wrote it."""
    name = unicodedata.normalize("NFC", name.encode(errors="replace").decode()).replace("\\", "/").replace("\0", "")
    return "/".join(part for part in PurePosixPath(name).parts if part.strip("/") not in ("", ".."))


def list_files(name: str, path: Path, stack: ExitStack) -> list[SourceFile]:
    """Return the file at `path`, or its members if `name` is a ZIP file's. `stack` keeps the archive open."""
    if get_suffix(name) != ".zip":
        return [SourceFile(clean_path(name), path.stat().st_size, path.read_bytes)]
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except (zipfile.BadZipFile, UnicodeDecodeError, NotImplementedError):
        raise Refused("The ZIP file is damaged.") from None
    members = [(_get_member_path(member), member) for member in archive.infolist() if not member.is_dir()]
    return [
        SourceFile(member_path, member.file_size, partial(_read_member, archive, member))
        for member_path, member in members
        if not any(map(is_hidden, member_path.split("/")))
    ]


def _get_member_path(member: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without saying so, and zipfile then reads them as CP437."""
    if member.flag_bits & UTF8_NAME_FLAG:
        return clean_path(member.filename)
    try:
        return clean_path(member.filename.encode("cp437").decode())
    except UnicodeError:
        return clean_path(member.filename)


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.flag_bits & ENCRYPTED_FLAG:
        raise Refused("The file is encrypted in its ZIP file.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile cannot bound the others
        raise Refused("The ZIP file compresses it with another method than Deflate.")
    try:
        with archive.open(member) as file:
            return file.read(member.file_size + 1)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError):
        raise Refused("The file is damaged in its ZIP file.") from None
