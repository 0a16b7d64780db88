"""Array routines that counting, scoring and importing share. numpy and Arrow release the GIL, so threads help."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

THREADS = min(os.cpu_count() or 1, 8)
Array = NDArray[Any]
Item = TypeVar("Item")
Result = TypeVar("Result")


def map_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, items))


def sort_keys(keys: Array, indices: Array | None = None) -> tuple[Array, Array]:
    """Return the non-negative int64 keys sorted, with each one's original index, or its element of `indices` if given.

    numpy sorts values several times faster than it sorts indices, so the place rides in the low bits where it fits.
    """
    indices = np.arange(len(keys)) if indices is None else indices
    index_bits = int(indices.max(initial=0)).bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bits > 63:
        order = np.argsort(keys, kind="stable")
        return keys[order], indices[order]
    packed = keys << index_bits
    packed |= indices
    packed.sort()
    indices = packed & ((1 << index_bits) - 1)
    packed >>= index_bits
    return packed, indices


def sort_unique(values: Array) -> Array:
    """As `np.unique`, which is slower and imports `np.ma`."""
    ordered = np.sort(values)
    return ordered[mark_run_starts(ordered)]


def mark_run_starts(values: Array) -> Array:
    """True for each element that differs from the one before it."""
    starts = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def concatenate_ranges(starts: Array, lengths: Array) -> Array:
    """range(start, start + length) for each pair, joined."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)
