"""Searching a version a few blocks at a time, so that no request is slow however large the version is."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import orjson

from training.records import Record, from_json, is_held_out
from webapp.datasets import texts
from webapp.datasets.models import Version
from webapp.storage.search_terms import normalize_text

PAGE = 20
MAX_QUERY = 200
# The work of one request, in bytes scanned. Decoding a record costs about as much as scanning 5,000.
MAX_SCAN_BYTES, DECODE_COST_BYTES = 8 * 2**20, 5000
MAX_BLOCKS = 32


@dataclass
class RecordHits:
    end: int  # the position from which to go on
    records: list[tuple[int, Record]] = field(default_factory=list)


def search(version: Version, query: str = "", split: str = "all", start: int = 0) -> RecordHits:
    """Return a page of the records from position `start` on with every word of `query`, ignoring case and accents."""
    words = normalize_text(query[:MAX_QUERY]).split()
    stored = [orjson.dumps(word)[1:-1].decode() for word in words]
    hits, scanned_bytes = RecordHits(start), 0
    blocks = version.blocks.filter(end__gt=start).order_by("end").values_list("end", "lines")[:MAX_BLOCKS]
    with closing(blocks.iterator(chunk_size=1)) as rows:  # type: ignore[type-var]
        for end, data in rows:
            for position, line in _iter_candidates(bytes(data), end, stored):
                if position < start:
                    continue
                if len(hits.records) == PAGE or scanned_bytes > MAX_SCAN_BYTES:
                    hits.end = position
                    return hits
                scanned_bytes += DECODE_COST_BYTES
                record = from_json(orjson.loads(line))
                if _contains_words(record, words) and (split == "all" or is_held_out(record) == (split == "held-out")):
                    hits.records.append((position, record))
            hits.end, scanned_bytes = end, scanned_bytes + len(data)
            if scanned_bytes > MAX_SCAN_BYTES:
                break
    return hits


def _iter_candidates(data: bytes, end: int, words: list[str]) -> Iterator[tuple[int, bytes]]:
    """The lines whose JSON holds the words."""
    folded = data.lower() if data.isascii() else normalize_text(data.decode()).encode()
    encoded_words = [word.encode() for word in words]
    if all(word in folded for word in encoded_words):
        lines = data.splitlines()
        for position, (line, lowered) in enumerate(zip(lines, folded.splitlines(), strict=True), end - len(lines)):
            if all(word in lowered for word in encoded_words):
                yield position, line


def _contains_words(record: Record, words: list[str]) -> bool:
    reasoning_texts = [turn.get("reasoning_content", "") for turn in record.context] + [
        r.reasoning for r in record.responses
    ]
    full_text = normalize_text("\n".join([texts.get_full_text(record), *reasoning_texts]))
    return all(word in full_text for word in words)
