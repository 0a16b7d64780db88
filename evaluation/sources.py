"""Where a task's rows come from: the publisher's files, or the hub."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn, Protocol

from evaluation.tasks import BenchmarkTask
from inference.errors import NotFound, Refused

MAX_FILES, MAX_BYTES = 20_000, 2**30
_SUFFIXES = {".json", ".jsonl", ".gz", ".csv", ".tsv", ".xlsx", ".parquet"}


class DataFile(Protocol):
    """A file that the caller knows how to read. Rows come with their numbers."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> Path: ...

    def iter_rows(self, expect: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]: ...

    def iter_cells(self) -> Iterator[tuple[int, list[str]]]: ...


class SourceRow:
    """A row whose field names are matched ignoring case and separators, and whose errors name its location."""

    def __init__(self, location: str, values: Mapping[str, Any]) -> None:
        self.location = location
        self.values = {_normalize_name(name): value for name, value in values.items()}

    def get(self, *names: str) -> Any:
        """The first of these fields that is not blank."""
        values = (self.values.get(_normalize_name(name)) for name in names)
        return next((value for value in values if value is not None and str(value).strip()), None)

    def get_text(self, *names: str) -> str:
        value = self.get(*names)
        if not isinstance(value, str | int | float):
            self.reject(f"“{names[0]}” is {'missing' if value is None else 'not text'}")
        return str(value)

    def wrap_nested(self, values: Any) -> "SourceRow":
        if not isinstance(values, Mapping):
            self.reject("it is not in the publisher's format")
        return SourceRow(self.location, values)

    def get_list(self, name: str) -> list[Any]:
        if not isinstance(value := self.get(name), list):
            self.reject(f"“{name}” is not a list")
        return value

    def reject(self, reason: str) -> NoReturn:
        raise Refused(f"{self.location}: {reason}.")


@lru_cache(maxsize=1024)
def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def read_file_rows(files: Sequence[DataFile], expect: Sequence[str]) -> Iterator[SourceRow]:
    return (
        SourceRow(f"{file.name}, row {number}", values) for file in files for number, values in file.iter_rows(expect)
    )


def read_hub_rows(path: str, name: str | None, split: str) -> Iterator[SourceRow]:
    import datasets

    with translate_hub_errors(path):
        data = datasets.load_dataset(path, name, split=split)
    data = data.remove_columns([key for key, kind in data.features.items() if isinstance(kind, datasets.Image)])
    return (SourceRow(f"{path}, {split} row {number}", values) for number, values in enumerate(data, 1))


@contextmanager
def translate_hub_errors(what: str) -> Iterator[None]:
    from huggingface_hub.utils import httpx  # whichever HTTP library the hub's client uses; slow to import

    try:
        yield
    except (OSError, httpx.HTTPError) as error:
        cause = (str(error).splitlines() or [type(error).__name__])[0][:300]
        raise Refused(
            f"{what} could not be fetched from the hub ({cause}). "
            "Give the publisher's files, or set HF_TOKEN if the dataset is gated."
        ) from error


def collect_files(task: BenchmarkTask, path: Path) -> dict[str, Path]:
    """The files that a file or a directory stands for, by the names that they keep."""
    if not path.exists():
        raise NotFound(f"There is no file or directory {path}.")
    files = {path.name: path}
    if path.is_dir():
        inside = {file.relative_to(path).as_posix(): file for file in sorted(path.rglob("*")) if file.is_file()}
        files = {name: file for name, file in inside.items() if not re.search(r"(^|/)(\.|__MACOSX)", name)}
        suffixes = _SUFFIXES | {".txt"} if task.source == "records" else _SUFFIXES
        files = {name: file for name, file in files.items() if file.suffix.lower() in suffixes}
        files = {name: file for name, file in files.items() if re.search(task.file_names, name.lower())} or files
    if task.name.partition("_")[0] == "mmlu":
        files |= _find_dev_files(files)
    if not files:
        raise Refused(f"{path} holds no data file ({', '.join(sorted(_SUFFIXES))}).")
    if len(files) > MAX_FILES or sum(file.stat().st_size for file in files.values()) > MAX_BYTES:
        raise Refused(f"A task takes up to {MAX_FILES:,} files and {MAX_BYTES // 2**20:,} MB, and {path} holds more.")
    return files


def _find_dev_files(files: dict[str, Path]) -> dict[str, Path]:
    """MMLU keeps a subject's examples in dev/, beside test/."""
    file_names = {file.name for file in files.values()}
    dev_directories = {file.name.replace("_test.", "_dev."): file.resolve().parent for file in files.values()}
    candidates = [
        candidate / name
        for name, directory in dev_directories.items()
        for candidate in (directory, directory.parent / "dev")
    ]
    return {file.name: file for file in candidates if file.name not in file_names and file.is_file()}


def split_files(
    files: Sequence[DataFile], scored: Sequence[str], examples: str
) -> tuple[list[DataFile], list[DataFile]]:
    """(files to score, files of examples), by the split that each one's name or directory mentions."""

    def filter_by_split(*splits: str) -> list[DataFile]:
        return [file for file in files if set(splits) & set(re.split("[^a-z]+", file.name.lower()))]

    test = filter_by_split(*scored)
    used_names = {file.name for file in test}
    example_files = [file for file in filter_by_split(examples) if file.name not in used_names]
    used_names = {file.name for file in example_files}
    test = test or [file for file in files if file.name not in used_names]
    return (test, example_files) if test else (example_files, [])


def get_stem(file: DataFile) -> str:
    return PurePosixPath(file.name).name.partition(".")[0]
