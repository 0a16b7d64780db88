"""`NgramTable.follow` as machine code, for texts that are long enough to repay compiling it.

A lookup reads a directory, narrows its range by binary search, and compares the last few keys as one vector. Most of
those reads miss the cache. Lookups therefore advance in batches, a step each at a time and with no branch, and prefetch
what their next step reads, so that the processor waits for many reads at once.
"""

import ctypes
from contextlib import suppress
from itertools import pairwise
from typing import Annotated

import numpy as np
from llvmlite import ir

from inference.llm.kernels import language
from inference.llm.kernels.compiler import CompileError, kernel
from inference.llm.kernels.language import (
    I16,
    I32,
    I64,
    LANES,
    Pointer,
    Value,
    Variable,
    allocate_local,
    loop,
    minimum,
    select,
)
from inference.llm.kernels.targets import Target, select_target
from inference.ngram.arrays import Array, map_parallel
from inference.ngram.model import Lookup, Model
from inference.ngram.table import ABSENT, NgramTable

BATCH = 128  # lookups
CELL = 8  # n-grams that an entry of the directory leads to, on average; up to twice as many
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
Ranks = Annotated[Pointer, I32, "int32"]
LowKeys = Annotated[Pointer, I32, "uint32"]


def compile_lookups(model: Model) -> list[Lookup]:
    """For `Model.score_batch`. There are none where kernels are switched off, or the process may not run them."""
    with suppress(CompileError):
        if target := select_target():
            return map_parallel(lambda table: CompiledTable(table, model.word_bits, target), model.tables[1:])
    return []


class CompiledTable:
    def __init__(self, table: NgramTable, word_bits: int, target: Target) -> None:
        self.word_bits = word_bits
        self.low_keys = table.low_keys if len(table) >= LANES else np.pad(table.low_keys, (0, LANES))
        # The directory says where the keys with each value of `key >> shift` start. A cell lies within one bucket.
        self.shift = min(32, (((len(table.buckets) - 1) << 32) * CELL // max(len(table), 1)).bit_length())
        firsts = np.arange(0, 1 << 32, 1 << self.shift).astype(np.uint32)
        edges = np.clip(table.buckets, 0, len(table)).tolist()
        cells = (start + table.low_keys[start:stop].searchsorted(firsts) for start, stop in pairwise(edges))
        self.directory = np.concatenate([*cells, [len(table)] * 2], dtype=np.int32)
        self._run = _Function(_follow.get_address(target, {}))

    def __call__(self, contexts: Array, words: Array) -> Array:
        ranks = np.empty(len(words), np.int32)
        sizes = len(words), len(self.low_keys), len(self.directory) - 2
        call = _follow(contexts, words, ranks, self.low_keys, self.directory, *sizes, self.word_bits, self.shift)
        arguments = np.array(call.encode_arguments(rows=1, tasks=1))
        self._run(arguments.ctypes.data, 0)
        return ranks


@kernel(
    lambda a: {
        "contexts": a.count,
        "words": a.count,
        "ranks": a.count,
        "low_keys": a.size,
        "directory": a.cells + 2,
    }
)
def _follow(
    _: Value,
    contexts: Ranks,
    words: Ranks,
    ranks: Ranks,
    low_keys: LowKeys,
    directory: Ranks,
    count: Value,
    size: Value,
    cells: Value,
    word_bits: Value,
    shift: Value,
) -> None:
    # Lookup i seeks keys[i] among lengths[i] n-grams from starts[i]. `wide` lists those with more than LANES left.
    keys, starts, lengths, wide = (allocate_local(I64, BATCH) for _ in range(4))
    still_wide = Variable(0, I64)

    def set_range(i: Value, start: Value, length: Value) -> None:
        starts[i], lengths[i], wide[still_wide.value] = start, length, i
        still_wide.value += (length > LANES).convert("zext", I64)
        for end in 0, length - 1:
            (low_keys + start + select(length > LANES, length >> 1, end)).prefetch()

    with loop(0, count, BATCH) as first:
        lookups = minimum(count - first, BATCH)
        with loop(0, lookups) as i:
            key = (contexts[first + i].convert("sext", I64) << word_bits) + words[first + i].convert("sext", I64)
            # An ABSENT context leads to the last cell, which is empty.
            keys[i], starts[i] = key & 0xFFFFFFFF, minimum(key >> shift, cells)
            (directory + starts[i]).prefetch()
        with loop(0, lookups) as i:
            start, stop = (directory[starts[i] + side].convert("sext", I64) for side in (0, 1))
            set_range(i, start, language.maximum(stop - start, 0))
        with language.emit_while(lambda: still_wide.value > 0):
            waiting, still_wide.value = still_wide.value, language.as_value(0)
            with loop(0, waiting) as j:
                i = wide[j]
                start, half = starts[i], lengths[i] >> 1
                above = keys[i] >= low_keys[start + half].convert("zext", I64)
                set_range(i, select(above, start + half, start), lengths[i] - half)
        with loop(0, lookups) as i:
            window = minimum(starts[i], size - LANES)
            equal = low_keys.load(window).equals(keys[i].convert("trunc", I32)).cast_bits(I16).convert("zext", I64)
            match_bits = equal >> starts[i] - window & (language.as_value(1) << lengths[i]) - 1
            offset = language.call("llvm.cttz.i64", I64, match_bits, language.as_value(0, ir.IntType(1)))
            ranks[first + i] = select(match_bits > 0, starts[i] + offset, ABSENT).convert("trunc", I32)
