"""Counting the n-grams of every order.

An n-gram's key is `context << word_bits | word`, where `context` is the rank of its first n - 1 words among the
(n - 1)-grams. Places in the text are kept sorted by the n-gram that ends there. Each order only refines that sorting,
so blocks of places that begin with different words never meet, and each is sorted in the cache and on its own thread.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from inference.ngram.arrays import Array, map_parallel, mark_run_starts, sort_keys, sort_unique
from inference.ngram.tokenizing import END, START

BLOCK = 1 << 16


@dataclass
class Counts:
    """The distinct n-grams of one order, sorted by key."""

    keys: Array
    counts: Array
    suffixes: Array  # the rank of each n-gram's last n - 1 words
    opening: slice  # those that begin with <s>


@dataclass
class _Block:
    ends: Array  # places where an n-gram ends
    ranks: Array  # the rank of that n-gram, ascending


def count_word_bits(vocabulary_size: int) -> int:
    return (vocabulary_size - 1).bit_length()


def count(ids: Array, vocabulary_size: int, order: int, boundaries: bool = True) -> list[Counts]:
    bits = count_word_bits(vocabulary_size)
    unigrams = np.bincount(ids, minlength=vocabulary_size)
    unigrams[[START] if boundaries else [START, END]] = 0
    levels = [Counts(np.arange(vocabulary_size), unigrams, np.zeros(vocabulary_size, np.int32), slice(START, END))]
    if order == 1:
        return levels

    # Whether an n-gram that ends at a place can be extended by the next token.
    can_extend = ids != END
    if not boundaries:
        can_extend &= (ids != START) & (np.roll(ids, -1) != END)
    blocks = _build_initial_blocks(ids, can_extend)
    rank_at = ids.copy()

    def update_ranks(task: tuple[_Block, int]) -> None:
        block, first_rank = task
        block.ranks += first_rank
        rank_at[block.ends] = block.ranks
        extendable = can_extend[block.ends]
        block.ends, block.ranks = block.ends[extendable], block.ranks[extendable]

    for n in range(2, order + 1):
        parts = map_parallel(partial(_extend, ids=ids, rank_at=rank_at, bits=bits), blocks)
        keys, counts, suffixes = (np.concatenate(column) for column in zip(*parts, strict=True))
        opening = levels[-1].opening
        low, high = np.searchsorted(keys, [opening.start << bits, opening.stop << bits]).tolist()
        levels.append(Counts(keys, counts, suffixes, slice(low, high)))
        if n < order:
            first_ranks = np.cumsum([0, *(len(part[0]) for part in parts[:-1])]).tolist()
            map_parallel(update_ranks, list(zip(blocks, first_ranks, strict=True)))
    return levels


def _build_initial_blocks(ids: Array, can_extend: Array) -> list[_Block]:
    positions = np.flatnonzero(can_extend)
    ranks, ends = (column.astype(np.int32) for column in sort_keys(ids.take(positions).astype(np.int64), positions))
    cuts = [0, *sort_unique(np.searchsorted(ranks, ranks[BLOCK::BLOCK])).tolist(), len(ranks)]
    return [_Block(ends[start:stop], ranks[start:stop]) for start, stop in pairwise(cuts)]


def _extend(block: _Block, ids: Array, rank_at: Array, bits: int) -> tuple[Array, Array, Array]:
    """Move the block on by one token, ranking its n-grams from 0. Returns their keys, counts and suffixes."""
    base = int(block.ranks[0]) if len(block.ranks) else 0
    ends = block.ends + 1
    keys, order = sort_keys((block.ranks - base).astype(np.int64) << bits | ids.take(ends))
    new = mark_run_starts(keys)
    first = np.flatnonzero(new)
    block.ends, block.ranks = ends[order], np.cumsum(new, dtype=np.int32) - 1
    counts = np.diff(first, append=len(keys)).astype(np.int32)
    return keys[first] + (base << bits), counts, rank_at.take(block.ends[first])
