"""Text to a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from inference.errors import Refused
from inference.ngram.arrays import Array, map_parallel
from inference.ngram.counting import Counts, count
from inference.ngram.model import Model
from inference.ngram.options import Options
from inference.ngram.smoothing import smooth
from inference.ngram.table import NgramTable
from inference.ngram.tokenizing import ASCII_SPACES, END, SPECIAL, START, UNKNOWN, Tokens, tokenize
from inference.ngram.vocabulary import Vocabulary


@dataclass
class Corpus:
    """A counted text, from which models of any smoothing, and any order up to the one counted, can be made."""

    vocabulary: Vocabulary
    levels: list[Counts]


def train(text: str | Iterable[str], *, vocabulary: Iterable[str] | None = None, **choices: Any) -> Model:
    """A model of one text or several. `choices` are the fields of `Options`."""
    options = Options(**choices)
    options.check()
    tokens = tokenize(text if isinstance(text, str) else "\n\n".join(text), options.tokenizer)
    return estimate(count_corpus(tokens, options, vocabulary), options)


def count_corpus(tokens: Tokens, options: Options, vocabulary: Iterable[str] | None = None) -> Corpus:
    if not len(tokens.ids):
        raise Refused("The corpus is empty: it holds no words.")
    frequencies = np.bincount(tokens.ids, minlength=len(tokens.words))
    if vocabulary is None:
        # Frequent words first: their entries then share the cache, and prediction finds them at the front.
        ranked = np.argsort(-frequencies, kind="stable")
        ranked = ranked[(ranked >= len(SPECIAL)) & (frequencies[ranked] >= options.min_count)]
        words = [*SPECIAL, *map(tokens.words.__getitem__, ranked.tolist())]
        renumbered = np.zeros(len(tokens.words), np.int32)
        renumbered[[START, END]] = START, END
        renumbered[ranked] = np.arange(len(SPECIAL), len(words))
    else:
        words = [*SPECIAL, *sorted(set(vocabulary) - set(SPECIAL))]
        if any(not word or set(word).intersection(ASCII_SPACES) for word in words):
            raise Refused("A word of the vocabulary is empty or holds white space.")
        numbers = {word: i for i, word in enumerate(words)}
        renumbered = np.array([numbers.get(word, UNKNOWN) for word in tokens.words], np.int32)
    if len(words) == len(SPECIAL):
        raise Refused(f"The vocabulary is empty: no word reaches the minimum count of {options.min_count}.")
    excluded = np.flatnonzero((renumbered == UNKNOWN) & (frequencies > 0))
    if len(excluded) and not options.unknown:
        raise Refused(f"“{tokens.words[excluded[0]]}” is not in the vocabulary, and there is no unknown-word token.")
    return Corpus(Vocabulary(words), count(renumbered.take(tokens.ids), len(words), options.order, options.boundaries))


def estimate(corpus: Corpus, options: Options) -> Model:
    levels = corpus.levels[: options.order]
    predictable = np.ones(len(corpus.vocabulary), bool)
    predictable[[UNKNOWN, START, END]] = options.unknown, False, options.boundaries
    smoothed = [(_to_log10(p), _to_log10(weights)) for p, weights in smooth(levels, predictable, options)]
    backoffs = [*(weights for _, weights in smoothed[1:]), None]
    tables = map_parallel(lambda i: NgramTable.build(levels[i].keys, smoothed[i][0], backoffs[i]), range(len(levels)))
    return Model(corpus.vocabulary, tables, options)


def _to_log10(values: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.minimum(np.log10(values.astype(np.float32)), 0)
