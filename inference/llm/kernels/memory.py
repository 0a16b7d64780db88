"""Aligned arrays for the kernels."""

import ctypes
import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

LINE = 64  # bytes
_ARENA = 2**30


def allocate_lazy_zeros(shape: tuple[int, ...], dtype: Any = np.float32, huge_pages: bool = False) -> np.ndarray:
    """Zeros that take memory only as they are written, and give it back when they go."""
    count = math.prod(shape)
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
    memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), flags=flags)
    if huge_pages:
        with suppress(AttributeError, OSError):  # Only Linux has them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def allocate_row_buffer(rows: int, width: int, dtype: Any = np.float32) -> np.ndarray:
    """Rows lie an odd number of cache lines apart. At a power of two, a column would fall into one cache set."""
    per_line = LINE // np.dtype(dtype).itemsize
    return allocate_lazy_zeros((rows, (-(-width // per_line) | 1) * per_line), dtype)[:, :width]


def trim_heap() -> None:
    """Gives freed memory back to the system. glibc would keep hundreds of megabytes of what packing has used."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Arena:
    """Room for weights. Every step reads all of them, which is faster from huge pages."""

    def __init__(self) -> None:
        self._free_region = np.empty(0, np.uint8)

    def allocate_zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free_region):
            self._free_region = allocate_lazy_zeros((max(size, _ARENA),), np.uint8, huge_pages=True)
        array, self._free_region = self._free_region[:size], self._free_region[size + -size % LINE :]
        return array.view(dtype).reshape(shape)
