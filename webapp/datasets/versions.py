"""Freezing records into a version, and reading them back."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import orjson
from django.db import DatabaseError, connection, transaction
from django.utils import timezone

from inference.errors import NotFound, Refused
from training.records import DEFAULT_HELD_OUT, Record, from_json, is_held_out, to_json
from webapp.datasets import counters, texts
from webapp.datasets.models import MAX_NAME, Block, Labels, SharedExchange, SkippedRow, Version
from webapp.datasets.summary import Summary

BLOCK_BYTES = 256 * 1024
SAMPLE_BLOCKS = 8
RESERVE_BYTES = 32 * 2**20  # of SQLite's disk, which deleting a draft and everybody else's work need
ABANDONED_AFTER = timedelta(hours=1)  # without a new block
DISCARDED = ""  # the name of a draft that can no longer be published
SPLITS = ("all", "train", "held-out")


def check_name(name: str) -> None:
    if len(name) > MAX_NAME or not re.fullmatch(r"\w([\w .-]*[\w.-])?", name):
        raise Refused(
            f"A dataset's name has up to {MAX_NAME} letters, digits, spaces, dots, hyphens and underscores, "
            "and starts with a letter or digit."
        )


def freeze(
    name: str,
    records: Iterable[Record],
    *,
    sources: Sequence[str] = (),
    filters: Sequence[str] = (),
    labels: str = Labels.UNKNOWN,
    user: Any = None,
    skipped: Sequence[tuple[int, str]] = (),
    test_set: bool = False,
) -> Version:
    """Stream `records` into the next version of `name`: all of them, or nothing. Call it outside a transaction.

    `labels` is the provenance of each record that states none, and the version's label is computed from the records.
    Records whose `meta["exchange"]` was withdrawn are left out. If nothing differs from the latest version, that one
    is returned, so a job that runs twice makes one version. `sources`, `filters` and `skipped` are read last, so the
    iterator may still add to them. With `test_set`, the dataset becomes a test set, and it stays one in later versions.
    """
    check_name(name)
    discard_abandoned()
    draft = Version.objects.create(name=name, created_by=user)
    try:
        exchanges: set[int] = set()
        facts = _write(draft, (fill_labels(record, labels) for record in _filter_withdrawn(records, exchanges)))
        facts.update(sources=list(sources), filters=list(filters))
        latest = Version.objects.published().filter(name=name).first()
        facts["is_test_set"] = test_set or bool(latest and latest.is_test_set)
        if latest and test_set:
            Version.objects.filter(name=name).update(is_test_set=True)
            latest.is_test_set = True
        same = latest and all(getattr(latest, key) == facts[key] for key in ("content_hash", "labels", "filters"))
        if latest and same and list(latest.skipped.order_by("pk").values_list("row", "reason")) == list(skipped):
            return latest
        for start in range(0, len(skipped), 1000):
            rows = skipped[start : start + 1000]
            SkippedRow.objects.bulk_create(SkippedRow(version=draft, row=row, reason=why) for row, why in rows)
        _publish(draft, facts, exchanges)
        return Version.objects.get(pk=draft.pk)
    finally:
        # If the database cannot be written now, the draft stays hidden until `discard_abandoned` removes it.
        with suppress(DatabaseError):
            if Version.objects.filter(pk=draft.pk, number=None).update(name=DISCARDED):
                discard(draft)


def fill_labels(record: Record, labels: str) -> Record:
    """Return `record` with the provenance `labels`, unless it states its own."""
    return record if record.labelled_by or labels == Labels.UNKNOWN else replace(record, labelled_by=str(labels))


def inherit_labels(record: Record, version: Version) -> Record:
    """Return a record of `version` with its provenance. Releases before 0.3.0 stored that only for the version."""
    return record if "labels" in version.statistics else fill_labels(record, version.labels)


def check_labels(name: str, labels: str) -> None:
    """Refuse to continue a dataset that people labelled with a model's labels, or the reverse."""
    opposite = Labels.MODEL if labels == Labels.PEOPLE else Labels.PEOPLE
    if Version.objects.published().filter(name=name, labels=opposite).exists():
        raise Refused(
            f"{name} is {opposite.label.lower()}, and people's and models' labels are kept apart. Pick another name."
        )


def _get_shared_ids() -> set[int]:
    return set(SharedExchange.objects.values_list("pk", flat=True))


def _filter_withdrawn(records: Iterable[Record], used: set[int]) -> Iterator[Record]:
    shared: set[int] | None = None
    for record in records:
        if (exchange := record.meta.get("exchange")) is not None:
            shared = _get_shared_ids() if shared is None else shared
            if exchange not in shared:
                continue
            used.add(exchange)
        yield record


def _serialize_record(record: Record) -> bytes:
    """Equal records give equal bytes, and so equal hashes."""
    data = to_json(record)
    if record.meta:
        data["meta"] = orjson.Fragment(orjson.dumps(record.meta, option=orjson.OPT_SORT_KEYS))
    return orjson.dumps(data, option=orjson.OPT_APPEND_NEWLINE)


def _write(draft: Version, records: Iterable[Record]) -> dict[str, Any]:
    summary, digest, lines, size = Summary(), hashlib.sha256(), bytearray(), 0

    def flush() -> None:
        nonlocal size
        if size:
            _check_disk()
        with transaction.atomic():
            _update_draft(draft)
            Block.objects.create(version=draft, end=summary.records, lines=bytes(lines))
        digest.update(lines)
        size += len(lines)
        lines.clear()

    for record in records:
        summary.add(record)
        lines += _serialize_record(record)
        if len(lines) >= BLOCK_BYTES:
            flush()
    if lines:
        flush()
    if not summary.records:
        raise Refused("There is no record to freeze.")
    return {
        "kind": summary.kind,
        "labels": summary.labels,
        "records": summary.records,
        "pairs": summary.pairs,
        "held_out": summary.held_out,
        "statistics": summary.to_statistics(),
        "content_hash": digest.hexdigest(),
        "size": size,
    }


def _check_disk() -> None:
    """Stop before SQLite's disk is full, since not even the draft could be deleted then."""
    if connection.vendor != "sqlite" or not (file := Path(connection.settings_dict["NAME"])).is_file():
        return
    if (free := shutil.disk_usage(file).free) < RESERVE_BYTES:
        with connection.cursor() as cursor:
            cursor.execute("SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size")
            reusable = cursor.fetchone()[0]
        if reusable < RESERVE_BYTES or free < RESERVE_BYTES // 2:
            raise Refused("The disk is nearly full, so the dataset was not saved. Free some space and try again.")


def _update_draft(draft: Version, **fields: Any) -> None:
    if not Version.objects.filter(pk=draft.pk, name=draft.name).update(created=timezone.now(), **fields):
        raise Refused("Writing the version stood still for too long, and it was discarded. Start it again.")


def _publish(draft: Version, facts: dict[str, Any], exchanges: set[int]) -> None:
    if exchanges and exchanges - _get_shared_ids():
        raise Refused("Somebody withdrew a shared exchange while the version was being written. Freeze it again.")
    with transaction.atomic():
        _update_draft(draft, number=counters.allocate_number(counters.get_dataset_counter_name(draft.name)), **facts)


def discard(hidden: Version) -> None:
    """Delete an unpublished version a few blocks at a time, so that other writers get their turn."""
    blocks = Block.objects.filter(version=hidden)
    while batch := list(blocks.values_list("pk", flat=True)[:16]):
        blocks.filter(pk__in=batch).delete()
        if connection.vendor == "sqlite" and not connection.in_atomic_block:
            connection.connection.executescript("PRAGMA incremental_vacuum(1024)")  # shrinks the file
    Version.objects.filter(pk=hidden.pk).delete()


def discard_abandoned() -> None:
    """Remove what killed or failed processes left half written."""
    drafts = Version.objects.filter(number=None)
    if (stale := drafts.filter(created__lt=timezone.now() - ABANDONED_AFTER)).exists():
        stale.update(name=DISCARDED)
    for abandoned in drafts.filter(name=DISCARDED):
        discard(abandoned)


def find(reference: str) -> Version:
    """A bare name means the latest version of a dataset, and "name@3" its third."""
    name, at, number = reference.partition("@")
    versions = Version.objects.published().filter(name=name)
    latest = versions.first()
    if latest is None:
        raise NotFound(f"There is no dataset named {name}.")
    if not at:
        return latest
    if re.fullmatch(r"[0-9]{1,9}", number) and (version := versions.filter(number=int(number)).first()):
        return version
    raise NotFound(f"{name} has no version {number}. Its latest is {latest}.")


def iter_blocks(version: Version, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """(records so far, JSON lines) from the block that holds position `start`. No cursor stays open in between."""
    while start < version.records:
        block = version.blocks.filter(end__gt=start).order_by("end").values_list("end", "lines").first()
        if block is None:
            raise NotFound(f"{version} was deleted while it was being read.")
        start = block[0]
        yield start, bytes(block[1])


def sample(version: Version) -> list[tuple[int, Record]]:
    """(position, record) from a few blocks spread over the version, which is all of a version of up to 2 MB."""
    ends = list(version.blocks.order_by("end").values_list("end", flat=True))
    chosen = {ends[len(ends) * index // SAMPLE_BLOCKS] for index in range(SAMPLE_BLOCKS if ends else 0)}
    sampled: list[tuple[int, Record]] = []
    for end, data in version.blocks.filter(end__in=chosen).order_by("end").values_list("end", "lines"):
        lines = bytes(data).splitlines()
        sampled += enumerate((from_json(orjson.loads(line)) for line in lines), end - len(lines))
    return sampled


def get_columns(version: Version) -> list[str]:
    """The names of the kept columns and criteria. Versions from 0.1.0 do not list theirs."""
    if "columns" in version.statistics:
        return version.statistics["columns"]
    return list({name: None for _, record in sample(version) for name in texts.get_columns(record)})


def read(version: Version, split: str = "all", held_out: float = DEFAULT_HELD_OUT) -> Iterator[Record]:
    """The records of a split, in order and in constant memory."""
    if split not in SPLITS:
        raise Refused(f"There is no split named {split}. Choose {', '.join(SPLITS)}.")
    records = (from_json(orjson.loads(line)) for _, lines in iter_blocks(version) for line in lines.splitlines())
    if split == "all":
        return records
    return (record for record in records if is_held_out(record, held_out) == (split == "held-out"))
