"""A model's words, and a hash table that finds their ids without making a Python string of any.

As in KenLM, a word is known by its 64-bit hash alone. Words of up to eight bytes cannot collide.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Self

import numpy as np

from inference.errors import Refused
from inference.ngram.arrays import Array
from inference.ngram.tokenizing import UNKNOWN

MAX_HASHED = 256  # bytes of a word that are hashed in numpy
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Stored indexes depend on this, and on all of `hash_spans`.


def make_uint64_windows(data: bytes) -> Array:
    """Element i is the little-endian integer in `data[i : i + 8]`."""
    return np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=(1,))


def hash_spans(windows: Array, starts: Array, lengths: Array) -> Array:
    """A hash of each run of bytes, from their `make_uint64_windows`."""

    def mix_hashes(hashes: Array | int, starts: Array, lengths: Array) -> Array:
        hashes = (windows[starts] & _MASKS.take(lengths, mode="clip")) ^ hashes
        hashes *= _MULTIPLIER
        hashes ^= hashes >> 29
        hashes *= _MULTIPLIER
        return hashes

    hashes, done = mix_hashes(0, starts, lengths), 8
    longer = np.flatnonzero(lengths > done)
    while len(longer) and done < MAX_HASHED:
        hashes[longer] = mix_hashes(hashes[longer], starts[longer] + done, lengths[longer] - done)
        done += 8
        longer = longer[lengths[longer] > done]
    for i in longer.tolist():  # A pass for every eight bytes would take minutes over a word of megabytes.
        spelling = windows[starts[i] : starts[i] + lengths[i]].astype(np.uint8)
        hashes[i] = int.from_bytes(blake2b(spelling.data, digest_size=8).digest())
    return hashes


def _hash_lines(data: bytes) -> Array:
    stops = np.append(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")), len(data))
    starts = np.append(0, stops[:-1] + 1)
    return hash_spans(make_uint64_windows(data), starts, stops - starts)


@dataclass
class WordIndex:
    """Open addressing with linear probing, at most half full. An empty slot holds UNKNOWN."""

    hashes: Array  # of each word, by id
    slots: Array  # word ids

    @classmethod
    def build(cls, text: bytes) -> Self:
        hashes = _hash_lines(text)
        homes = _compute_home_slots(hashes[UNKNOWN + 1 :], len(hashes))
        order, counter = np.argsort(homes, kind="stable"), np.arange(len(homes))
        slot_indices = (
            np.maximum.accumulate(homes[order] - counter) + counter
        )  # each at its home, or after the one before
        slots = np.full(max(1 << _count_slot_bits(len(hashes)), int(slot_indices[-1]) + 2), UNKNOWN, np.int32)
        slots[slot_indices] = order + UNKNOWN + 1
        return cls(hashes, slots)

    def find(self, hashes: Array) -> Array:
        slot_indices = _compute_home_slots(hashes, len(self.hashes))
        ids = self.slots.take(slot_indices)
        unresolved = np.flatnonzero((self.hashes.take(ids) != hashes) & (ids != UNKNOWN))
        while len(unresolved):
            slot_indices[unresolved] += 1
            ids[unresolved] = probed_ids = self.slots.take(slot_indices.take(unresolved))
            unresolved = unresolved[(self.hashes.take(probed_ids) != hashes.take(unresolved)) & (probed_ids != UNKNOWN)]
        return ids

    def encode(self, words: Sequence[str]) -> Array:
        return self.find(_hash_lines("\n".join(words).encode(errors="replace")))


def _count_slot_bits(words: int) -> int:
    return words.bit_length() + 1


def _compute_home_slots(hashes: Array, words: int) -> Array:
    return (hashes >> 64 - _count_slot_bits(words)).view(np.int64)


class Vocabulary:
    """Made from a list of words, or from a stored model's mapped files, of which it reads only what is asked for."""

    def __init__(self, words: list[str]) -> None:
        self.words = words

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def text(self) -> bytes:
        """One word on each line."""
        return "\n".join(self.words).encode()

    @cached_property
    def index(self) -> WordIndex:
        return WordIndex.build(self.text)


class StoredVocabulary(Vocabulary):
    def __init__(self, mapped_text: Array, index: WordIndex) -> None:
        self._mapped_text, self.index = mapped_text, index

    def __len__(self) -> int:
        return len(self.index.hashes)

    @cached_property
    def words(self) -> list[str]:  # type: ignore[override]
        words = self._mapped_text.tobytes().decode(errors="replace").split("\n")
        if len(words) != len(self):
            raise Refused("The n-gram model is damaged: its files disagree on how many words there are.")
        return words
