"""What a derived version is made of."""

import math
from dataclasses import dataclass, field
from typing import Any

from inference.errors import NotFound, Refused
from webapp.datasets import versions
from webapp.datasets.curation import benchmarks
from webapp.datasets.models import DatasetKind, Version

MAX_SOURCES = 20


@dataclass(frozen=True)
class Derivation:
    """Plain values, so that a job can carry it. The steps run in the order of these fields, and mixing comes last."""

    sources: list[int]  # ids of versions
    weights: list[float] = field(default_factory=list)  # one share per source; none takes every record
    remove: list[int] = field(default_factory=list)  # numbers of records, from 1, of the only source
    edits: dict[str, dict[str, Any]] = field(default_factory=dict)  # a record's number -> its new stored form
    mask_personal: bool = False
    where: list[str] = field(default_factory=list)  # expressions that must all hold
    not_in_versions: list[int] = field(default_factory=list)
    not_in_benchmarks: list[str] = field(default_factory=list)  # TASK, or TASK=PATH of the publisher's files
    not_in_runs: list[int] = field(default_factory=list)  # ids of benchmark runs
    rubric: str = ""  # that each record's best response must pass
    judge: str = ""  # of the rubric
    dedupe: bool = False

    def load_sources(self) -> list[Version]:
        if not 0 < len(self.sources) <= MAX_SOURCES:
            raise Refused(f"A dataset is derived from 1 to {MAX_SOURCES} versions.")
        if len(self.weights) not in (0, len(self.sources)) or not all(0 < w < math.inf for w in self.weights):
            raise Refused("Each weight is a number above 0.")
        sources = [get_version_by_id(pk) for pk in self.sources]
        if len({source.kind == DatasetKind.TEXT for source in sources}) > 1:
            raise Refused("Plain text and conversations cannot share a dataset. Choose sources of one sort.")
        if numbers := [*self.remove, *map(int, self.edits)]:
            if len(sources) > 1:
                raise Refused("Records are removed or replaced in one dataset at a time. Mix it afterwards.")
            if absent := [number for number in numbers if not 0 < number <= sources[0].records]:
                raise Refused(f"{sources[0]} has no record {absent[0]}. Its records are 1 to {sources[0].records:,}.")
        return sources

    def load_test_items(self) -> tuple[benchmarks.Items, list[str]]:
        """What no record may overlap, and the names of where it comes from."""
        items, names = [], []
        for version in map(get_version_by_id, self.not_in_versions):
            items += [[record.prompt] for record in versions.read(version)]
            names.append(str(version))
        for task, _, data in (reference.partition("=") for reference in self.not_in_benchmarks):
            items += benchmarks.load_benchmark_items(task, data)
            names.append(task)
        for run in self.not_in_runs:
            items += benchmarks.load_run_items(run)
            names.append(benchmarks.list_runs().get(run, f"benchmark run {run}"))
        return items, names


def get_version_by_id(pk: int) -> Version:
    if version := Version.objects.published().filter(pk=pk).first():
        return version
    raise NotFound("A dataset version that this needs has been deleted.")


def parse_weighted_sources(references: list[str]) -> tuple[list[int], list[float]]:
    """The ids and weights of NAME, NAME@3 or NAME:WEIGHT references. Beside a stated weight, a missing one is 1."""
    parts = [reference.partition(":") for reference in references]
    try:
        weights = [float(weight) if colon else 1.0 for _, colon, weight in parts]
    except ValueError:
        raise Refused("A weight is a number after the dataset's name, as in chats:3.") from None
    return [versions.find(name).pk for name, _, _ in parts], weights if any(part[1] for part in parts) else []
