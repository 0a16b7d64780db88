"""Passing buffers between numpy and Arrow. Arrow's own converters import pandas, which takes longer than our work."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from inference.ngram.arrays import Array


def from_numpy(values: Array) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def from_slices(data: bytes, offsets: Array | Sequence[int]) -> pa.Array:
    """The strings between each offset and the next, with no copy of `data`."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def from_strings(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    return from_slices(b"".join(encoded), np.cumsum([0, *map(len, encoded)]))


def to_numpy(values: pa.Array) -> Array:
    return np.from_dlpack(values)
