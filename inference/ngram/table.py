"""The n-grams of one order, in about ten bytes each."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from inference.ngram.arrays import Array, sort_keys, sort_unique

ABSENT = -1  # the rank of an n-gram that a table lacks
_LOW = 0xFFFFFFFF


@dataclass
class NgramTable:
    """Sorted keys (see `counting`), of which only the low 32 bits are stored with each n-gram.

    Keys with the same high bits form a bucket. Back-off weights repeat so often that each n-gram holds only an index
    into the distinct ones. Neither saving loses anything. Logarithms are to base 10, as in ARPA files.
    """

    buckets: Array  # where each bucket starts, and the last one ends
    low_keys: Array
    logprobs: Array
    backoff_codes: Array  # empty for the highest order
    backoff_values: Array

    @classmethod
    def build(cls, keys: Array, logprobs: Array, backoffs: Array | None) -> Self:
        last_bucket = int(keys[-1]) >> 32 if len(keys) else 0
        buckets = np.searchsorted(keys, np.arange(last_bucket + 2) << 32)
        backoffs = np.empty(0, np.float32) if backoffs is None else backoffs
        values = sort_unique(backoffs)
        codes = np.searchsorted(values, backoffs).astype(np.min_scalar_type(len(values)))
        return cls(buckets, keys.astype(np.uint32), logprobs, codes, values)

    def __len__(self) -> int:
        return len(self.low_keys)

    def get_keys(self) -> Array:
        return np.repeat(np.arange(len(self.buckets) - 1) << 32, np.diff(self.buckets)) | self.low_keys

    def get_backoffs(self, ranks: Array | slice | int) -> Array:
        return self.backoff_values.take(self.backoff_codes[ranks])

    def find(self, keys: Array) -> tuple[Array, Array]:
        """For sorted keys: the rank of each, and whether it is here at all."""
        low = keys.astype(np.uint32)
        ranks, is_present = np.zeros(len(keys), np.int64), np.zeros(len(keys), bool)
        cuts = np.searchsorted(keys, np.arange(len(self.buckets)) << 32)
        used = np.flatnonzero((cuts[1:] > cuts[:-1]) & (self.buckets[1:] > self.buckets[:-1]))
        spans = np.stack([cuts[used], cuts[used + 1], self.buckets[used], self.buckets[used + 1]], axis=1)
        for first, last, start, stop in spans.tolist():
            # Leaving out the bucket's last key keeps every answer inside the bucket.
            np.add(self.low_keys[start : stop - 1].searchsorted(low[first:last]), start, out=ranks[first:last])
            is_present[first:last] = True
        if len(used):
            is_present &= self.low_keys.take(ranks) == low
        return ranks, is_present

    def find_successors(self, contexts: Array, words: Array, word_bits: int) -> Array:
        """The rank of each word after its context, which is a rank in the table below. Either may be ABSENT.

        The lookups are sorted, so that they walk the table from front to back.
        """
        positions = np.flatnonzero(contexts != ABSENT)
        keys, positions = sort_keys(
            contexts.take(positions).astype(np.int64) << word_bits | words.take(positions), positions
        )
        key_ranks, present = self.find(keys)
        ranks = np.full(len(words), ABSENT, np.int32)
        ranks[positions] = np.where(present, key_ranks, ABSENT)
        return ranks

    def rank(self, key: int) -> int:
        """How many keys are below this one."""
        if key >> 32 >= len(self.buckets) - 1:
            return len(self)
        start, stop = self.buckets[key >> 32 : (key >> 32) + 2].tolist()
        return start + int(self.low_keys[start:stop].searchsorted(np.uint32(key & _LOW)))

    def find_one(self, key: int) -> int | None:
        rank = self.rank(key)
        return rank if self.rank(key + 1) > rank else None
