"""A model from lists of n-grams that another program estimated, in any order and perhaps pruned."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from inference.ngram.arrays import Array, map_parallel, mark_run_starts, sort_keys
from inference.ngram.counting import count_word_bits
from inference.ngram.model import Model
from inference.ngram.options import Options
from inference.ngram.table import NgramTable
from inference.ngram.tokenizing import END
from inference.ngram.vocabulary import Vocabulary


@dataclass
class Entries:
    ngrams: Array  # [entries, n] word ids
    logprobs: Array
    backoffs: Array
    lines: Array  # where the file lists each

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @classmethod
    def from_unlisted(cls, ngrams: Array, logprobs: Array | float) -> Self:
        zeros = np.zeros(len(ngrams), np.float32)
        return cls(ngrams, zeros + logprobs, zeros, zeros.astype(np.int64))


class DuplicateNgramError(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def build_model(words: list[str], sections: list[Entries], options: Options) -> Model:
    bits = count_word_bits(len(words))
    tables: list[NgramTable] = []
    while len(tables) < len(sections):
        n = len(tables) + 1
        section = sections[n - 1]
        contexts, missing = _find_contexts(section.ngrams, tables, bits)
        if len(missing):
            # Pruning dropped a context. List it with the probability that backing off gives it, which changes no score.
            length = missing.shape[1]
            runs = np.column_stack([missing, np.full(len(missing), END)])
            logprobs = (
                Model(Vocabulary(words), tables[:length], options).score(runs.ravel())[0].reshape(runs.shape)[:, -2]
            )
            sections[length - 1] = Entries.join([sections[length - 1], Entries.from_unlisted(missing, logprobs)])
            del tables[length - 1 :]
            continue
        keys, order = sort_keys(contexts << bits | section.ngrams[:, -1])
        new = mark_run_starts(keys)
        if not new.all():
            raise DuplicateNgramError(int(section.lines[order[new.argmin()]]))
        tables.append(
            NgramTable.build(keys, section.logprobs[order], section.backoffs[order] if n < len(sections) else None)
        )
    return Model(Vocabulary(words), tables, options)


def _find_contexts(ngrams: Array, tables: list[NgramTable], bits: int) -> tuple[Array, Array]:
    """The rank of each n-gram's context, or else the shortest beginnings of n-grams that the tables lack."""
    ranks = ngrams[:, 0].astype(np.int64) * bool(tables)
    is_present = np.ones(len(ngrams), bool)

    def find_column(task: tuple[int, slice]) -> None:
        column, rows = task
        keys, order = sort_keys(ranks[rows] << bits | ngrams[rows, column])
        ranks[rows][order], is_present[rows][order] = tables[column].find(keys)

    for column in range(1, len(tables)):
        map_parallel(
            find_column, [(column, slice(start, start + (1 << 18))) for start in range(0, len(ngrams), 1 << 18)]
        )
        if not is_present.all():
            return ranks, np.unique(ngrams[~is_present, : column + 1], axis=0)
    return ranks, ngrams[:0]
