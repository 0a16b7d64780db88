"""Running a derivation. The sources are read twice: once to decide what stays, and once to write it."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from evaluation.contamination import ContaminationIndex
from training.records import Record, from_json, keep_identity
from webapp.datasets import texts, versions
from webapp.datasets.curation import personal_data, rubric_filter
from webapp.datasets.curation.duplicates import DuplicateFinder
from webapp.datasets.curation.expressions import RecordFilter
from webapp.datasets.curation.recipe import Derivation
from webapp.datasets.formats.base import Progress, discard_progress
from webapp.datasets.models import Labels, Version

Reader = Callable[[Version], Iterable[tuple[int, Record]]]  # each record with its position
RETAINED = 0
JUDGED_BATCH_SIZE, BATCH_SIZE = 16, 1000  # records between two reports of progress


@dataclass
class Decisions:
    """What a derivation does to the records that it read."""

    reasons: list[str]  # why a record is dropped, by the codes in `fates`
    codes: list[np.ndarray]  # for each source, each record's code: KEPT or an index into `reasons`
    masked: Counter[str] = field(default_factory=Counter)
    equalized_pairs: int = 0  # pairs whose two responses are equal after masking

    @property
    def counts(self) -> list[int]:
        return np.bincount(np.concatenate(self.codes), minlength=len(self.reasons)).tolist()

    @property
    def dropped(self) -> dict[str, int]:
        return dict(zip(self.reasons[1:], self.counts[1:], strict=True))


def iter_all_records(version: Version) -> Iterable[tuple[int, Record]]:
    return enumerate(versions.read(version))


class Pipeline:
    """`read` gives each source's records: all of them, or a sample for a preview."""

    def __init__(self, derivation: Derivation, read: Reader = iter_all_records) -> None:
        self.derivation, self._read = derivation, read
        self.sources = derivation.load_sources()
        self._tests: list[tuple[str, Callable[[int, Record], bool]]] = []
        if removed := set(derivation.remove):
            self._tests.append(
                (f"Removed by number: {_format_record_numbers(removed)}", lambda number, _: number not in removed)
            )
        for record_filter in build_filters(derivation, self.sources):
            self._tests.append((f"Filtered out by {record_filter.expression}", _wrap_record_test(record_filter)))
        self._rubric: rubric_filter.RubricFilter | None = None
        if derivation.rubric and (read is iter_all_records or not derivation.judge):  # A preview waits for no judge.
            self._rubric = rubric_filter.build_filter(derivation.rubric, derivation.judge)
        items, names = derivation.load_test_items()
        if names:
            index = ContaminationIndex(items)
            self._tests.append(
                (f"Overlapping {', '.join(names)}", lambda _, r: not index.has_overlap(texts.get_full_text(r)))
            )

    def classify_records(self, progress: Progress = discard_progress) -> Decisions:
        outcome, finder = Decisions(["Kept", *(reason for reason, _ in self._tests)], []), DuplicateFinder()
        if self._rubric:
            name = self._rubric.reference + (
                f", judged by {self._rubric.judge_name}" if self._rubric.judge_name else ""
            )
            outcome.reasons += [f"Failing the rubric {name}", "Not scored by the rubric"]
        batch_size = JUDGED_BATCH_SIZE if self.derivation.judge else BATCH_SIZE
        done, total = 0, sum(version.records for version in self.sources)
        for version in self.sources:
            source_codes, numbered_records = bytearray(), self._iter_transformed(version, outcome)
            while batch := list(islice(numbered_records, batch_size)):
                for code, (_, record) in zip(self._classify_batch(batch), batch, strict=True):
                    source_codes.append(code)
                    if self.derivation.dedupe and code == RETAINED:
                        finder.add(record)
                done += len(batch)
                progress(done / total)
            outcome.codes.append(np.frombuffer(source_codes, np.uint8))
        if self.derivation.dedupe:
            self._drop_duplicates(outcome, finder)
        if self.derivation.weights:
            self._apply_weights(outcome)
        return outcome

    def iter_records(self, outcome: Decisions) -> Iterator[tuple[int, int, Record]]:
        """Yield (code, number in its source, record as edited and masked), in the order of the sources."""
        for version, source_codes in zip(self.sources, outcome.codes, strict=True):
            transformed = self._iter_transformed(version, Decisions([], []))  # `outcome` has its counts already.
            for code, (number, record) in zip(source_codes.tolist(), transformed, strict=True):
                yield code, number, record

    def describe_steps(self, outcome: Decisions) -> list[str]:
        """Return the steps and what each did, for the new version's list of filters."""
        lines = []
        if self.derivation.edits:
            lines.append(f"Edited: {_format_record_numbers(map(int, self.derivation.edits))}")
        if self.derivation.mask_personal:
            counts = personal_data.describe_counts(outcome.masked) or "none was found"
            lines.append(f"Personal data is masked ({counts})")
        if outcome.equalized_pairs:
            lines.append(f"Pairs whose responses are equal after masking ({outcome.equalized_pairs:,} dropped)")
        return lines + [f"{reason} ({count:,} dropped)" for reason, count in outcome.dropped.items()]

    def _classify_batch(self, batch: list[tuple[int, Record]]) -> list[int]:
        """Return each record's code. The rubric comes last, since it may call a judge."""
        codes = [
            next((code for code, (_, passes) in enumerate(self._tests, 1) if not passes(number, record)), RETAINED)
            for number, record in batch
        ]
        if self._rubric:
            retained = [index for index, code in enumerate(codes) if code == RETAINED]
            rubric_codes = {True: RETAINED, False: len(self._tests) + 1, None: len(self._tests) + 2}
            outcomes = self._rubric.evaluate([batch[index][1] for index in retained])
            for index, has_passed in zip(retained, outcomes, strict=True):
                codes[index] = rubric_codes[has_passed]
        return codes

    def _iter_transformed(self, version: Version, outcome: Decisions) -> Iterator[tuple[int, Record]]:
        """Yield each record with its number, edited and masked. What masking does is counted in `outcome`."""
        for position, stored in self._read(version):
            record = versions.inherit_labels(stored, version)
            if edit := self.derivation.edits.get(str(position + 1)):
                record = _apply_edit(record, edit)
            if self.derivation.mask_personal:
                unmasked, record = record, personal_data.mask_record(record, outcome.masked)
                outcome.equalized_pairs += count_lost_pairs(unmasked, record)
            yield position + 1, record

    def _drop_duplicates(self, outcome: Decisions, finder: DuplicateFinder) -> None:
        exact, near = finder.find()
        codes = exact * len(outcome.reasons) + near * (len(outcome.reasons) + 1)
        outcome.reasons += ["Exact duplicates", "Near duplicates"]
        for source_codes in outcome.codes:
            retained = np.flatnonzero(source_codes == RETAINED)
            source_codes[retained], codes = codes[: len(retained)], codes[len(retained) :]

    def _apply_weights(self, outcome: Decisions) -> None:
        """The largest mix with the stated shares in which no record is repeated. The same sources give the same mix."""
        retained = [np.flatnonzero(source_codes == RETAINED) for source_codes in outcome.codes]
        weights = self.derivation.weights
        # A preview reads only a part of a large source, and scales what it finds.
        parts = [
            len(source_codes) / version.records
            for source_codes, version in zip(outcome.codes, self.sources, strict=True)
        ]
        unit = min(len(indices) / part / weight for indices, part, weight in zip(retained, parts, weights, strict=True))
        for version, source_codes, indices, part, weight in zip(
            self.sources, outcome.codes, retained, parts, weights, strict=True
        ):
            surplus = max(len(indices) - round(unit * weight * part), 0)
            omitted = random.Random(version.content_hash).sample(range(len(indices)), surplus)
            source_codes[indices[omitted]] = len(outcome.reasons)
        outcome.reasons.append(f"Left out to mix {' : '.join(f'{weight:g}' for weight in weights)}")


def count_lost_pairs(before: Record, after: Record) -> int:
    return 0 if before is after else len(list(before.pairs())) - len(list(after.pairs()))


def _apply_edit(record: Record, edit: dict[str, Any]) -> Record:
    """Return the stored form `edit` as a record that keeps the split of `record`, and its link to a shared chat."""
    edited = from_json(edit)
    origin = {key: record.meta[key] for key in ("exchange",) if key in record.meta}
    labelled_by = Labels.MIXED.value if record.labelled_by == Labels.MODEL else record.labelled_by
    return keep_identity(replace(edited, meta=edited.meta | origin, labelled_by=labelled_by), record)


def build_filters(derivation: Derivation, sources: list[Version]) -> list[RecordFilter]:
    columns = [column for version in sources for column in versions.get_columns(version)] if derivation.where else []
    return [RecordFilter(expression, columns) for expression in derivation.where]


def _wrap_record_test(test: Callable[[Record], bool]) -> Callable[[int, Record], bool]:
    return lambda _, record: test(record)


def _format_record_numbers(numbers: Iterable[int], max_count: int = 50) -> str:
    ordered = sorted(numbers)
    return f"record{'s' * (len(ordered) > 1)} " + ", ".join(
        [*map(str, ordered[:max_count]), *["…"] * (len(ordered) > max_count)]
    )
