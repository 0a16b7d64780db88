"""Where the labelling job reads its records, and saves its progress so that a later attempt resumes."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import orjson
from django.core.files.storage import default_storage

from inference.errors import Refused
from training.records import Record, from_json, to_json
from webapp.datasets import versions
from webapp.datasets.models import Version
from webapp.jobs.run import Run
from webapp.storage import files
from webapp.tuning.labelling.labellers import Question

BATCH_SIZE = 64  # records between two saves


class Source(ABC):
    total: int  # how many records it has,
    done: int  # and how many of them are saved
    guidelines = ""  # for a judge
    questions: Sequence[Question] = ()

    @abstractmethod
    def iter_pending_batches(self) -> Iterator[list[Record]]:
        """Yield the records that no attempt has saved. Each batch is saved before the next is requested."""

    @abstractmethod
    def save_batch(self, batch: list[Record], labelled: Sequence[Record | None]) -> None:
        """Save what each record of `batch` became."""

    @abstractmethod
    def iter_labelled(self) -> Iterator[Record | None]:
        """Yield what each record that is meant for the dataset became."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Return the lines for the new version's list of sources."""

    def summarize(self, version: Version | None) -> dict[str, Any]:
        """Return what the job's result says beside the counts of `version`."""
        return {"dataset": str(version), "version": version.pk} if version else {}


class DatasetSource(Source):
    """The records of dataset versions. Each labelled batch is a file under the job's storage prefix."""

    def __init__(self, run: Run, source_versions: list[Version]) -> None:
        self._run, self._versions = run, source_versions
        self.total = sum(version.records for version in source_versions)
        self.done = run.state.get("labelled", 0)

    def iter_pending_batches(self) -> Iterator[list[Record]]:
        pending = islice(chain.from_iterable(map(versions.read, self._versions)), self.done, None)
        while batch := list(islice(pending, BATCH_SIZE)):
            yield batch

    def save_batch(self, batch: list[Record], labelled: Sequence[Record | None]) -> None:
        lines = b"".join(orjson.dumps(to_json(record)) + b"\n" for record in labelled if record)
        key = self._get_key(self.done)
        default_storage.delete(key)  # An attempt may have died while writing it.
        files.write(key, io.BytesIO(lines))
        self.done += len(batch)
        self._run.save(labelled=self.done)

    def iter_labelled(self) -> Iterator[Record | None]:
        for start in range(0, self.total, BATCH_SIZE):
            if not default_storage.exists(key := self._get_key(start)):
                self._run.save(labelled=start)
                raise Refused("The answers saved so far have been cleaned up. Resume the job to write them again.")
            with default_storage.open(key) as file:
                lines = file.read().splitlines()
            yield from (from_json(orjson.loads(line)) for line in lines)
            yield from [None] * (min(BATCH_SIZE, self.total - start) - len(lines))

    def describe(self) -> list[str]:
        return [f"Prompts from {version}" for version in self._versions]

    def _get_key(self, start: int) -> str:
        return f"{self._run.storage_prefix}/labelled/{start}.jsonl"
