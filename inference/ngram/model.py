"""A back-off n-gram model and the questions that it answers."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import pairwise, repeat

import numpy as np

from inference.ngram.arrays import THREADS, Array, map_parallel, sort_unique
from inference.ngram.counting import count_word_bits
from inference.ngram.options import Options
from inference.ngram.table import ABSENT, NgramTable
from inference.ngram.tokenizing import END, SPECIAL, START, UNKNOWN, get_open_sentence, unescape_token
from inference.ngram.vocabulary import Vocabulary

LN10 = math.log(10)
SMALL_BATCH, LARGE_BATCH = 1 << 15, 1_000_000
Lookup = Callable[[Array, Array], Array]


class Model:
    """Safe to share between threads. A history is a list of word ids, which begins with START if a sentence does."""

    def __init__(self, vocabulary: Vocabulary, tables: list[NgramTable], options: Options) -> None:
        self.vocabulary = vocabulary
        self.tables = tables
        self.options = options
        self.order = len(tables)
        self.word_bits = count_word_bits(len(vocabulary))

    @property
    def words(self) -> list[str]:
        return self.vocabulary.words

    @property
    def ngrams(self) -> list[int]:
        """How many n-grams there are of each order. As in ARPA files, unigrams include the three special tokens."""
        return [len(table) for table in self.tables]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for table in self.tables for array in vars(table).values())

    @cached_property
    def numbers(self) -> dict[str, int]:
        return dict(zip(self.words, range(len(self.words)), strict=True))

    def encode(self, words: Iterable[str]) -> Array:
        return np.fromiter(map(self.numbers.get, words, repeat(UNKNOWN)), np.int32)

    def history(self, text: str) -> list[int]:
        return [START, *self.encode(get_open_sentence(text, self.options.tokenizer)).tolist()]

    def probability(self, word: str, context: Sequence[str] = ()) -> float:
        """P(word | context), for tokens as the vocabulary spells them. A context may begin with "<s>"."""
        return 10 ** float(self.distribution(self.encode(context).tolist())[self.numbers.get(word, UNKNOWN)])

    def distribution(self, history: Sequence[int]) -> Array:
        """The log10 probability of every word after `history`."""
        seen = []  # each context that the model has, longest first, with the back-off weight of the longer ones
        weight: np.float32 | np.ndarray = np.float32(0)
        for length in range(min(len(history), self.order - 1), 0, -1):
            rank = self._find(history[-length:])
            if rank is not None:
                seen.append((self.tables[length], rank, weight))
                weight = weight + self.tables[length - 1].get_backoffs(rank)
        logprobs = self.tables[0].logprobs + weight
        for table, rank, weight in reversed(seen):
            followers = slice(table.rank(rank << self.word_bits), table.rank(rank + 1 << self.word_bits))
            logprobs[table.low_keys[followers] & (1 << self.word_bits) - 1] = table.logprobs[followers] + weight
        return logprobs

    def _find(self, ngram: Sequence[int]) -> int | None:
        rank = ngram[0]
        for table, word in zip(self.tables[1:], ngram[1:], strict=False):
            next_rank = table.find_one(rank << self.word_bits | word)
            if next_rank is None:
                return None
            rank = next_rank
        return rank

    def predict(self, text: str, count: int = 5, prefix: str = "") -> list[tuple[str, float]]:
        """The likeliest words after `text` that begin with `prefix` in any case, with their probabilities."""
        logprobs = self.distribution(self.history(text))
        logprobs[: len(SPECIAL)] = -np.inf
        candidate_ids = self._find_ids_with_prefix(prefix.casefold()) if prefix else None
        best = (
            find_top_indices(logprobs, count)
            if candidate_ids is None
            else candidate_ids[find_top_indices(logprobs[candidate_ids], count)]
        )
        return [(unescape_token(self.words[i]), 10 ** float(logprobs[i])) for i in best.tolist()]

    @cached_property
    def _alphabetical(self) -> tuple[list[str], Array]:
        folded = [word.casefold() for word in self.words]
        ids = sorted(range(len(folded)), key=folded.__getitem__)
        return [folded[i] for i in ids], np.array(ids)

    def _find_ids_with_prefix(self, prefix: str) -> Array:
        folded, ids = self._alphabetical
        return ids[bisect_left(folded, prefix) : bisect_left(folded, prefix + "\U0010ffff")]

    def score(self, ids: Array, lookups: Sequence[Lookup] = ()) -> tuple[Array, Array]:
        """Each token's log10 probability, and the order of the n-gram that supplied it.

        `ids` are runs of tokens that each close with END. The first of a run is scored with no context.
        `lookups` stand in for the `follow` of each table above the unigrams.
        """
        if len(ids) <= SMALL_BATCH:
            return self.score_batch(ids, lookups)
        starts = np.append(0, np.flatnonzero(ids == END) + 1)
        count = THREADS * math.ceil(len(ids) / THREADS / LARGE_BATCH)
        cuts = sort_unique(starts[np.searchsorted(starts, np.linspace(0, len(ids), count + 1))])
        batches = map_parallel(lambda cut: self.score_batch(ids[cut[0] : cut[1]], lookups), list(pairwise(cuts)))
        return np.concatenate([batch[0] for batch in batches]), np.concatenate([batch[1] for batch in batches])

    def score_batch(self, ids: Array, lookups: Sequence[Lookup] = ()) -> tuple[Array, Array]:
        """`score` on one thread."""
        lookups = lookups or [partial(table.find_successors, word_bits=self.word_bits) for table in self.tables[1:]]
        ids = ids.astype(np.int32, copy=False)
        ranks, contexts, openings = [ids], [], np.flatnonzero(np.roll(ids, 1) == END)
        for lookup in lookups:  # For each order and place: the n-gram that ends there, and the one just before it.
            contexts.append(np.roll(ranks[-1], 1))
            contexts[-1][openings] = ABSENT
            if contexts[-1].max(initial=ABSENT) == ABSENT:
                break
            ranks.append(lookup(contexts[-1], ids))
        logprobs, orders = np.zeros(len(ids), np.float32), np.zeros(len(ids), np.uint8)
        unresolved: Array | slice = slice(None)  # the places for which no longer n-gram was found
        for n in range(len(ranks), 0, -1):
            order_ranks = ranks[n - 1][unresolved]
            absent, orders[unresolved] = order_ranks == ABSENT, n
            if not absent.all():
                logprobs[unresolved] += np.where(absent, 0, self.tables[n - 1].logprobs.take(order_ranks))
            unresolved = np.flatnonzero(absent) if isinstance(unresolved, slice) else unresolved[absent]
            if n > 1:
                positions = unresolved[contexts[n - 2].take(unresolved) != ABSENT]
                logprobs[positions] += self.tables[n - 2].get_backoffs(contexts[n - 2].take(positions))
        return logprobs, orders


def find_top_indices(logprobs: Array, count: int) -> Array:
    """The indices of the `count` highest values, best first, leaving out the impossible."""
    # The first words are the frequent ones, so the best of them set a bar that few of the others reach.
    front = logprobs[: 4 * count + 256]
    threshold = np.partition(front, -count)[-count] if 0 < count <= len(front) else -np.inf
    candidates = np.flatnonzero(logprobs >= max(threshold, np.finfo(np.float32).min))
    return candidates[np.argsort(-logprobs[candidates], kind="stable")[:count]]
