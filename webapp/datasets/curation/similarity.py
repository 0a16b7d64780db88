"""Which tokenized records are near duplicates: MinHash proposes pairs, and an exact comparison decides.

Boilerplate is text that many records share, such as an instruction or a template. It is no evidence that two records
are alike, though a difference in it is evidence that they are not. So the similarity of two records is

    shared bigrams outside boilerplate / (those + all bigrams that only one of the two has)
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import IO

import numpy as np
from rensa import RMinHash

# A record's tokens are START, its prompt, ANSWER, its best answer, OTHER_ANSWERS, the others, and END.
START, ANSWER, OTHER_ANSWERS, END = "<start>", "<best>", "<others>", "<end>"
_MARKER_IDS = [zlib.crc32(marker.encode()) for marker in (START, ANSWER, OTHER_ANSWERS, END)]

MIN_SIMILARITY = 0.8  # of whole records
MIN_PART_SIMILARITIES = 0.6, 0.8, 0.8  # of the prompts, the best answers and the other answers
MAX_REPLACED_TOKENS = 2  # in a row; a longer replacement is other content, not an edit
BOILERPLATE_TOKENS = 5  # A run of this many tokens is boilerplate...
BOILERPLATE_COUNT = 6  # ...if distinct records hold it this often.
# One byte of each hash is kept (Li and König, "b-Bit Minwise Hashing"), so a band of four is one 32-bit integer.
HASH_COUNT = 64
MIN_ESTIMATE = 0.6  # the share of equal hashes below which a pair is not compared exactly
BATCH_RECORDS, BATCH_PAIRS = 1000, 50_000
MAX_COUNTER_BITS = 28
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class _Part:
    bigrams: list[int]
    evidence: set[int]  # the bigrams outside boilerplate


class TokenizedCorpus:
    """The 32-bit token ids in `token_file`, where record i lies between `offsets[i]` and `offsets[i + 1]`.

    Only the records at the indices `distinct` are counted and compared.
    """

    def __init__(self, token_file: IO[bytes], offsets: np.ndarray, distinct: np.ndarray) -> None:
        self._token_file, self._offsets, self._distinct = token_file, offsets, distinct
        # The counts are in a hash table without keys. A collision only makes a run look more common than it is.
        counter_bits = min(max(int(offsets[-1]).bit_length() + 1, 16), MAX_COUNTER_BITS)
        self._shift = np.uint64(64 - counter_bits)
        self._counts = np.zeros(2**counter_bits, np.uint8)
        for tokens in self._iter_batches():
            slots, is_inside_record = self._hash_runs(tokens)
            slots, counts = np.unique(slots[is_inside_record], return_counts=True)
            self._counts[slots] = np.minimum(self._counts[slots] + counts, BOILERPLATE_COUNT)

    def iter_candidates(self, keys: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yield (earlier, later) indices of records with equal `keys` and similar MinHash signatures, in order."""
        if not len(self._distinct):
            return
        signatures = np.concatenate([self._compute_signatures(tokens) for tokens in self._iter_batches()])
        keys = keys[self._distinct]
        candidates: set[tuple[int, int]] = set()
        for band in signatures.view(np.uint32).T:
            for earlier, later in _iter_bucket_pairs(keys.astype(np.uint64) << np.uint64(32) | band):
                is_close = (signatures[earlier] == signatures[later]).mean(axis=1) >= MIN_ESTIMATE
                indices = self._distinct[earlier[is_close]].tolist(), self._distinct[later[is_close]].tolist()
                candidates.update(zip(*indices, strict=True))
        yield from sorted(candidates)

    def is_similar(self, first_index: int, second_index: int) -> bool:
        shared_total = differing_total = 0
        parts = self._read_parts(first_index), self._read_parts(second_index)
        for first, second, threshold in zip(*parts, MIN_PART_SIMILARITIES, strict=True):
            differing = set(first.bigrams).symmetric_difference(second.bigrams)
            shared_count = len(first.evidence & second.evidence)
            if shared_count < threshold * (shared_count + len(differing)):
                return False
            # Replacing n tokens changes n + 1 bigrams on both sides. An insertion changes only one on one side.
            if min(_count_max_run(part.bigrams, differing) for part in (first, second)) > MAX_REPLACED_TOKENS + 1:
                return False
            shared_total += shared_count
            differing_total += len(differing)
        return shared_total >= MIN_SIMILARITY * (shared_total + differing_total) > 0

    def _read_tokens(self, start_index: int, end_index: int) -> np.ndarray:
        start, end = self._offsets[start_index], self._offsets[end_index]
        self._token_file.seek(4 * start)
        return np.frombuffer(self._token_file.read(4 * (end - start)), np.uint32)

    def _iter_batches(self) -> Iterator[np.ndarray]:
        """Yield the concatenated tokens of the distinct records, BATCH_RECORDS records at a time."""
        for start in range(0, len(self._distinct), BATCH_RECORDS):
            indices = self._distinct[start : start + BATCH_RECORDS].tolist()
            yield np.concatenate([self._read_tokens(index, index + 1) for index in indices])

    def _read_parts(self, index: int) -> list[_Part]:
        tokens = self._read_tokens(index, index + 1)
        bigrams, is_evidence = _hash_ngrams(tokens, 2), self._mark_evidence(tokens)
        token_ids = tokens.tolist()
        bounds = [token_ids.index(marker_id) for marker_id in _MARKER_IDS]
        return [
            _Part(bigrams[start:end].tolist(), set(bigrams[start:end][is_evidence[start:end]].tolist()))
            for start, end in pairwise(bounds)
        ]

    def _hash_runs(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the counter slot of the run that starts at each token, and whether the run stays in its record."""
        slots = _hash_ngrams(tokens, BOILERPLATE_TOKENS) >> self._shift
        record_numbers = np.cumsum(tokens == _MARKER_IDS[0])
        return slots, record_numbers[: len(slots)] == record_numbers[BOILERPLATE_TOKENS - 1 :]

    def _mark_evidence(self, tokens: np.ndarray) -> np.ndarray:
        """Return for each bigram of `tokens` whether it lies outside every run of boilerplate."""
        slots, is_inside_record = self._hash_runs(tokens)
        is_common = is_inside_record & (self._counts[slots] >= BOILERPLATE_COUNT)
        is_evidence = tokens[1:] != _MARKER_IDS[0]
        for offset in range(BOILERPLATE_TOKENS - 1):
            is_evidence[offset : offset + len(is_common)] &= ~is_common
        return is_evidence

    def _compute_signatures(self, tokens: np.ndarray) -> np.ndarray:
        """Return the MinHash signature of each record's evidence, as bytes of shape (records, HASH_COUNT)."""
        positions = np.flatnonzero(self._mark_evidence(tokens))
        record_bounds = np.append(np.flatnonzero(tokens == _MARKER_IDS[0]), len(tokens))
        offsets = np.searchsorted(positions, record_bounds).astype(np.uint64)
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(
            _hash_ngrams(tokens, 2)[positions], offsets, HASH_COUNT, 0
        )
        return np.array(matrix.to_rows(), np.uint32).astype(np.uint8)


def _hash_ngrams(tokens: np.ndarray, order: int) -> np.ndarray:
    """Return a 64-bit hash of each run of `order` tokens."""
    hashes = np.zeros(max(len(tokens) - order + 1, 0), np.uint64)
    for offset in range(order):
        hashes += tokens[offset : offset + len(hashes)]
        hashes *= _MULTIPLIER
    return hashes


def _count_max_run(bigrams: list[int], differing: set[int]) -> int:
    """Return the length of the longest run of `bigrams` that are all in `differing`."""
    runs = groupby(bigrams, key=differing.__contains__)
    return max((len(list(run)) for is_differing, run in runs if is_differing), default=0)


def _iter_bucket_pairs(buckets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield arrays of (earlier, later) positions: each member of a bucket with its first member and its predecessor.

    All pairs of a bucket would be quadratic in its size.
    """
    order = np.argsort(buckets, kind="stable")
    ordered = buckets[order]
    later = np.flatnonzero(ordered[1:] == ordered[:-1]) + 1
    first = np.searchsorted(ordered, ordered[later])
    for earlier in first, later - 1:
        for start in range(0, len(later), BATCH_PAIRS):
            yield order[earlier[start : start + BATCH_PAIRS]], order[later[start : start + BATCH_PAIRS]]
