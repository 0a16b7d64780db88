"""The `whitespace` tokenizer for scoring: straight from bytes to a model's word ids, with no Python string between.

It gives the ids that `tokenize` and `Model.encode` give, several times faster.
"""

import numpy as np

from inference.ngram.arrays import Array
from inference.ngram.tokenizing import END, ESCAPES, SPECIAL, START, UNKNOWN, insert_boundaries
from inference.ngram.vocabulary import WordIndex, hash_spans, make_uint64_windows


def encode_lines(index: WordIndex, data: bytes) -> tuple[Array, Array]:
    """Each line that holds a word as START ... END, and the length in bytes of each unknown word."""
    values, windows = np.frombuffer(data, np.uint8), make_uint64_windows(data)
    edges = np.flatnonzero(np.diff(_mark_whitespace(values), prepend=True, append=True))
    starts, lengths = edges[::2], edges[1::2] - edges[::2]
    words = index.find(hash_spans(windows, starts, lengths))

    # Text that spells a boundary token stays text.
    boundary_indices = np.flatnonzero((words == START) | (words == END))
    escaped = [SPECIAL[UNKNOWN], *(ESCAPES[token] for token in SPECIAL[START:])]
    lengths[boundary_indices] = np.array([len(word.encode()) for word in escaped])[words[boundary_indices]]
    words[boundary_indices] = index.encode(escaped)[words[boundary_indices]]

    opens = np.zeros(len(words) + 1, bool)
    opens[0] = opens[np.searchsorted(starts, np.flatnonzero(values == ord("\n")))] = True
    return insert_boundaries(words, np.flatnonzero(opens[:-1])), lengths[words == UNKNOWN]


def _mark_whitespace(values: Array) -> Array:
    """Mark the bytes of ASCII_SPACES, which are 9 to 13 and 32, and NUL."""
    return (values - np.uint8(9) <= 4) | (values == 32) | (values == 0)
