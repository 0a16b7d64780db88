"""Exports of Label Studio and Argilla, flattened into one row for each task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from webapp.datasets.formats import argilla, label_studio
from webapp.datasets.formats.annotations import merge_annotations
from webapp.datasets.formats.base import Fields, ImportOptions, Skipped
from webapp.datasets.formats.conversations import RESPONSE
from webapp.datasets.formats.values import find_column

LABEL_STUDIO, ARGILLA = "Label Studio", "Argilla"
Item = tuple[int, Fields] | Skipped


@dataclass(frozen=True)
class ToolExport:
    name: str
    options: ImportOptions
    has_cells: bool  # it is a CSV file

    @classmethod
    def detect(cls, sample: Sequence[Fields], options: ImportOptions, has_cells: bool) -> "ToolExport | None":
        for row in sample:
            if label_studio.is_export(row) or argilla.is_export(row):
                return cls(LABEL_STUDIO if label_studio.is_export(row) else ARGILLA, options, has_cells)
        return None

    def flatten(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield each task under the number of its first row."""
        for item in _group_by_task(items):
            yield item if isinstance(item, Skipped) else self._flatten_task(*item)

    def _flatten_task(self, number: int, rows: list[Fields]) -> Item:
        if self.name == ARGILLA:
            return number, merge_annotations(*argilla.parse_record(rows[0]))
        if self.has_cells:
            rows = [label_studio.unescape_cells(row) for row in rows]
        columns, annotations = label_studio.parse_task(rows, self.options.label_names)
        is_draft = find_column(columns, RESPONSE) and not any(map(label_studio.is_annotated, rows))
        if is_draft and not self.options.unranked:
            return Skipped(number, "nobody has annotated this task, so its response is an unreviewed draft")
        return number, merge_annotations(columns, annotations)


def _group_by_task(items: Iterable[Item]) -> Iterator[tuple[int, list[Fields]] | Skipped]:
    first_number, rows = 0, list[Fields]()
    for item in items:
        if isinstance(item, Skipped):
            yield item
            continue
        number, row = item
        if rows and not label_studio.is_same_task(rows[0], row):
            yield first_number, rows
            rows = []
        if not rows:
            first_number = number
        rows.append(row)
    if rows:
        yield first_number, rows
