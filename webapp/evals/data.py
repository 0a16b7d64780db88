"""The files and records that a run reads."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from django.core.files import File

from evaluation import sources
from inference.errors import Refused
from training.records import Record, compute_split_point
from webapp.datasets import formats, versions
from webapp.datasets.formats import tables
from webapp.datasets.models import Version
from webapp.storage import files


@dataclass(frozen=True)
class UploadedTable:
    """An `evaluation.sources.DataFile`. A row that cannot be read ends the run, since a score must cover them all."""

    name: str
    path: Path

    def iter_rows(self, expect: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        for row in tables.read_rows(self.path, expect, name=self.name):
            if isinstance(row, formats.Skipped):
                raise Refused(f"{self.name}, row {row.row}: {row.reason.rstrip('.?')}.")
            yield row

    def iter_cells(self) -> Iterator[tuple[int, list[str]]]:
        return tables.read_cells(self.path, name=self.name)


def describe_uploads(names: Sequence[str], total_bytes: int) -> str:
    """Return the data name of a run on uploaded files, or refuse them."""
    if total_bytes > sources.MAX_BYTES:
        raise Refused(f"A task takes up to {sources.MAX_BYTES // 2**20:,} MB of files.")
    if len(set(names)) < len(names):
        raise Refused("Two of the files have the same name.")
    return "".join(names) if len(names) < 2 else f"{len(names)} files"


def read_dataset(version: Version, held_out: float, selection: dict[str, Any] | None = None) -> list[Record]:
    """Return the held-out split of `version`, or one record for each prompt of `Evaluation.selection`."""
    if selection is None:
        return list(versions.read(version, "held-out", held_out))
    split_points = set(selection["split_points"])
    records: dict[float, Record] = {}
    for source in Version.objects.filter(pk__in=selection["versions"]).order_by("-pairs", "pk"):
        for record in versions.read(source):
            if (point := compute_split_point(record)) in split_points:
                records.setdefault(point, record)
    return list(records.values())


def store_files(contents: Iterable[tuple[str, IO[bytes] | File]]) -> str:
    """Keep named files where any worker can read them. Gives the key of their directory, if there are any."""
    directory = ""
    for name, content in contents:
        directory = directory or f"evaluations/{uuid.uuid4().hex}"
        with content:
            files.write(f"{directory}/{name}", content)
    return directory


def open_stored_tables(key: str) -> list[UploadedTable]:
    names = [member.removeprefix(f"{key}/") for member in files.walk(key)]
    if not names:
        raise Refused("The files of this run are gone from storage.")
    directory = files.get_local_path(key)
    return [UploadedTable(name, directory / name) for name in sorted(names)]


def read_records(uploads: Sequence[UploadedTable], skipped: list[str]) -> Iterator[Record]:
    """As `dataset import` reads them. The rows that it would skip are added to `skipped`."""
    for table in uploads:
        for item in formats.read(table.path, name=table.name):
            if isinstance(item, formats.Skipped):
                skipped.append(f"{table.name}, row {item.row}: {item.reason}")
            else:
                yield item.record
