"""Importing, deriving, exporting and deleting datasets, for pages, commands and jobs alike."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from django.db import router, transaction
from django.db.models import ProtectedError, RestrictedError
from django.db.models.deletion import Collector

from inference.errors import Refused
from training.records import Record
from webapp.accounts.models import User
from webapp.datasets import formats, sharing, versions
from webapp.datasets.curation.recipe import Derivation
from webapp.datasets.formats.base import Progress, discard_progress
from webapp.datasets.formats.reading import make_no_records_error
from webapp.datasets.formats.writers import FORMATS, ROWS, Export
from webapp.datasets.models import DatasetKind, Labels, SharedExchange, Version
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job

if TYPE_CHECKING:
    from webapp.datasets.options import ImportJob

NO_PREFERENCE = "No response is preferred to another. If a column says which is better, map it as the winner."


@dataclass(frozen=True)
class ImportResult:
    version: Version
    format: str
    skipped: list[tuple[int, str]]
    unused_columns: list[str]  # kept in each record's `meta`
    warnings: list[str]


def import_files(
    name: str,
    paths: Sequence[Path],
    options: formats.ImportOptions,
    *,
    source: str = "",
    labels: str = "",
    user: User | None = None,
    progress: Progress = discard_progress,
) -> ImportResult:
    """Make one version of all the files' records. `source` says where they came from, if their names do not."""
    skipped: list[tuple[int, str]] = []
    warnings: list[str] = []
    filters, unused = _describe_options(options), dict[str, None]()

    def open_file(index: int) -> formats.FileImport:
        return formats.read(paths[index], options, progress=lambda done: progress((index + done) / len(paths)))

    def iter_records() -> Iterator[Record]:
        for index, path in enumerate(paths):
            prefix, any_read, skipped_rows = f"{path.name}: " * (len(paths) > 1), False, []
            reading = open_file(index) if index else first
            for item in reading:
                if isinstance(item, formats.Skipped):
                    skipped_rows.append(item)
                else:
                    any_read = True
                    yield item.record
            skipped_rows.sort(key=lambda item: item.row)
            if not any_read:
                raise make_no_records_error(path.name, skipped_rows)
            skipped.extend((item.row, prefix + item.reason) for item in skipped_rows)
            warnings.extend(prefix + warning for warning in reading.warnings)
            unused.update(dict.fromkeys(reading.unused_columns))
        if skipped:
            filters.append(f"Rows that gave no record were skipped: {len(skipped):,}")

    first = open_file(0)
    shape = first.shape
    version = versions.freeze(
        name,
        iter_records(),
        sources=[f"{source or ', '.join(path.name for path in paths)}, read as {shape.name}"],
        filters=filters,
        labels=labels or shape.labels,
        user=user,
        skipped=skipped,
        test_set=options.test_set,
    )
    if version.kind == DatasetKind.PREFERENCES and not (version.pairs or version.statistics["bad"]):
        warnings.append(NO_PREFERENCE)
    return ImportResult(version, shape.name, skipped, list(unused), warnings)


def submit_import(options: "ImportJob", user: User | None = None) -> Job:
    return jobs.submit("dataset-import", f"Import {options.name}", options, user=user)


def _describe_options(options: formats.ImportOptions) -> list[str]:
    lines = [f"The column {column} is the {field}" for field, column in options.mapping.items()]
    if options.style == "chat":
        lines.append("Template rows are written as chats")
    if options.lower_is_better:
        lines.append("A lower score is better")
    if options.decimal:
        lines.append(f"The decimal mark is “{options.decimal}”")
    if options.label_names:
        lines.append(f"The labels 0, 1, ... are {', '.join(options.label_names)}")
    return lines


def derive(
    name: str, derivation: Derivation, *, user: User | None = None, progress: Progress = discard_progress
) -> tuple[Version, dict[str, int]]:
    """The next version of `name`, and how many records were dropped for each reason."""
    from webapp.datasets.curation.pipeline import RETAINED, Pipeline  # It loads numpy, which other commands do without.

    versions.check_name(name)
    pipeline = Pipeline(derivation)
    outcome = pipeline.classify_records(lambda done: progress(0.7 * done))
    filters, total = pipeline.describe_steps(outcome), sum(outcome.counts)
    if not outcome.counts[RETAINED]:
        raise Refused(f"No record is left. {'. '.join(filters)}.")

    def iter_retained_records() -> Iterator[Record]:
        for done, (code, _, record) in enumerate(pipeline.iter_records(outcome)):
            if done % 1000 == 0:
                progress(0.7 + 0.3 * done / total)
            if code == RETAINED:
                yield record

    sources = [
        f"Derived from {source} ({(codes == RETAINED).sum():,} of {source.records:,} "
        f"records): {'; '.join(source.sources)}"
        for source, codes in zip(pipeline.sources, outcome.codes, strict=True)
    ]
    lines = [line.removesuffix(": ")[:1000] for line in sources]
    version = versions.freeze(name, iter_retained_records(), sources=lines, filters=filters, user=user)
    return version, outcome.dropped


def submit_derivation(name: str, derivation: Derivation, user: User | None = None) -> Job:
    """What can be refused without reading the records is refused now."""
    from webapp.datasets.curation.pipeline import build_filters
    from webapp.datasets.options import DeriveJob

    versions.check_name(name)
    build_filters(derivation, derivation.load_sources())
    return jobs.submit("dataset-derive", f"Derive {name}", DeriveJob(name=name, derivation=derivation), user=user)


def freeze_feedback(name: str, kinds: Sequence[str], *, unreviewed: bool = False, user: User | None = None) -> Version:
    versions.check_labels(name, Labels.PEOPLE)
    statuses = [SharedExchange.Status.APPROVED] + [SharedExchange.Status.PENDING] * unreviewed
    which = "Approved exchanges, and those that nobody has reviewed" if unreviewed else "Only approved exchanges"
    return versions.freeze(
        name,
        sharing.iter_records(kinds, statuses),
        sources=[f"Exchanges that people shared from chat and the arena: {', '.join(kinds)}"],
        filters=[which, "Withdrawn exchanges are left out"],
        labels=Labels.PEOPLE,
        user=user,
    )


def get_row_choices(version: Version) -> list[str]:
    """What a row of an export can hold, the usual thing first."""
    if version.kind == DatasetKind.PREFERENCES:
        return ["pairs"] * bool(version.pairs) + ["unpaired", "best", "prompts"]
    return {"instructions": ["best", "prompts"], "prompts": ["prompts"], "text": ["text"]}[version.kind]


def export(version: Version, format: str, split: str = "all", rows: str = "") -> Export:
    choices = get_row_choices(version)
    if not rows and choices[0] == "unpaired" and format != "rankings" and not version.statistics["bad"]:
        raise Refused(
            f"In {version} no response is preferred to another. "
            "Export it in the rankings format, or ask for the best responses or the prompts as its rows."
        )
    if rows and rows not in choices:
        raise Refused(f"{version} cannot be exported as {ROWS.get(rows, rows).lower()}. Choose {', '.join(choices)}.")
    statistics = version.statistics
    return Export(
        versions.read(version, split),
        format,
        rows or choices[0],
        train_on_all_turns=statistics["endorsed"] == statistics["multi_turn"],
        structured=bool(statistics.get("with_reasoning") or statistics.get("with_tools")),
    )


def count_omitted_records(records: Iterable[Record], rows: str) -> list[tuple[list[str], str, int]]:
    """What the formats would leave out of `records`: the formats, the reason, and the number of records."""
    records, by_loss = list(records), defaultdict(list)
    for format in FORMATS if rows != "text" else ():
        if format != "rankings":
            trial = Export(records, format, rows)
            deque(trial.iter_examples(), maxlen=0)
            for loss in trial.omitted.items():
                by_loss[loss].append(FORMATS[format])
    return [(names, reason, count) for (reason, count), names in by_loss.items()]


def delete(version: Version) -> None:
    """One UPDATE hides the version, so that nobody sees it half deleted."""
    with transaction.atomic():
        try:
            Collector(router.db_for_write(Version)).collect([version])
        except (ProtectedError, RestrictedError) as error:
            raise Refused(f"{version} cannot be deleted: {_describe_dependents(error.args[1])} on it.") from None
        Version.objects.filter(pk=version.pk).update(number=None, name=versions.DISCARDED)
    versions.discard(version)


def _describe_dependent(row: Any) -> str:
    """A row that links a version to a language model stands for that model."""
    model = getattr(row, "model", None) if row._meta.model_name == "trainedon" else None
    return f"the model “{model}”" if model else f"the {row._meta.verbose_name} “{row}”"


def _describe_dependents(dependents: Any) -> str:
    names = sorted(_describe_dependent(dependent) for dependent in islice(dependents, 5))
    more = f" and {len(dependents) - 5} more" if len(dependents) > 5 else ""
    return f"{', '.join(names)}{more} depend{'s' * (len(dependents) == 1)}"
