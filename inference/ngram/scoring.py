"""How well a model predicts a text."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from inference.errors import Refused
from inference.ngram.arrays import THREADS, Array, map_parallel
from inference.ngram.lines import encode_lines
from inference.ngram.model import LN10, Lookup, Model
from inference.ngram.tokenizing import END, START, UNKNOWN, Tokens, locate_tokens, normalize, tokenize
from inference.perplexity import PerplexityResult

# In characters. Sorted lookups gain from large blocks, and compiled ones from blocks that stay in the cache.
SORTED_BLOCK, COMPILED_BLOCK = 5_000_000, 500_000
MIN_THREADED_CHARACTERS, MIN_COMPILED_CHARACTERS = 200_000, 10_000_000


@dataclass(slots=True)
class ScoredToken:
    word: str
    id: int
    start: int  # its place in the normalized text; a sentence's end takes up none
    stop: int
    logprob: float  # natural logarithm
    spelling: float  # what spelling out an unknown word adds to it
    order: int  # of the n-gram that supplied it; 0 where add-k gave the share of an unseen one


def compute_spelling_logprob(size: Any) -> Any:
    """Eight bits for each byte of a word of this size and for its end, the same for every model."""
    return -(size + 1) * math.log(256)


def _mask_predicted(model: Model, ids: Array) -> Array:
    """The places that the model predicts."""
    return ids != START if model.options.boundaries else (ids != START) & (ids != END)


def evaluate(model: Model, text: str) -> PerplexityResult:
    """Unless the text is impossible, this reads no more of a stored model than the text's own words and n-grams."""
    if model.options.tokenizer == "whitespace":
        index, lookups = model.vocabulary.index, _select_lookups(model, len(text))

        def score_block(span: tuple[int, int]) -> Array:
            data = text[span[0] : span[1]].encode(errors="replace")
            ids, unknown_lengths = encode_lines(index, data)
            return _sum_statistics(model, ids, model.score_batch(ids, lookups)[0], unknown_lengths, len(data))

        totals = sum(
            map_parallel(score_block, _split_blocks(text, COMPILED_BLOCK if lookups else SORTED_BLOCK)), np.zeros(6)
        )
        if totals[0] > -np.inf:  # Otherwise the result names an n-gram, for which it needs the words.
            return _build_result(totals)
    return evaluate_tokens(model, tokenize(text, model.options.tokenizer))


def _select_lookups(model: Model, characters: int) -> list[Lookup]:
    """Compiled ones, for a text that repays loading LLVM and building a directory of each table."""
    if characters <= max(MIN_COMPILED_CHARACTERS, sum(model.ngrams) // 4):
        return []
    from inference.ngram.compiled import compile_lookups

    return compile_lookups(model)


def _split_blocks(text: str, size: int) -> list[tuple[int, int]]:
    """Whole lines, as many blocks for each thread."""
    count = THREADS * math.ceil(len(text) / THREADS / size) if len(text) > MIN_THREADED_CHARACTERS else 1
    cuts = {text.find("\n", len(text) * i // count) + 1 for i in range(1, count)}
    return list(pairwise(sorted({0, *cuts, len(text)})))


def evaluate_tokens(model: Model, tokens: Tokens) -> PerplexityResult:
    ids = model.vocabulary.index.encode(tokens.words).take(tokens.ids)
    logprobs, _ = model.score(ids, _select_lookups(model, tokens.size))
    lengths = np.array([len(word.encode()) for word in tokens.words])
    totals = _sum_statistics(model, ids, logprobs, lengths.take(tokens.ids[ids == UNKNOWN]), tokens.size)
    impossible = np.flatnonzero((logprobs == -np.inf) & _mask_predicted(model, ids))
    return _build_result(totals, _format_ngram(tokens, int(impossible[0]), model.order) if len(impossible) else None)


def _sum_statistics(model: Model, ids: Array, logprobs: Array, unknown_lengths: Array, size: int) -> Array:
    """The first arguments of `PerplexityResult.of`, which add up over the parts of a text."""
    scored, unknown = _mask_predicted(model, ids), ids == UNKNOWN
    known_logprob, unknown_logprob = (
        logprobs[mask].sum(dtype=np.float64) * LN10 for mask in (scored & ~unknown, unknown)
    )
    spelling = compute_spelling_logprob(unknown_lengths).sum()
    return np.array(
        [known_logprob + unknown_logprob, np.count_nonzero(scored), size, len(unknown_lengths), known_logprob, spelling]
    )


def _build_result(totals: Array, unseen: str | None = None) -> PerplexityResult:
    logprob, tokens, size, oov, known_logprob, spelling = totals.tolist()
    if not tokens:
        raise Refused("The text is empty: it holds no words.")
    return PerplexityResult.from_logprob(logprob, int(tokens), int(size), int(oov), known_logprob, spelling, unseen)


def _format_ngram(tokens: Tokens, position: int, order: int) -> str:
    ngram = tokens.ids[max(position + 1 - order, 0) : position + 1].tolist()
    opening = max((i for i, token in enumerate(ngram) if token == START), default=0)
    return " ".join(tokens.words[i] for i in ngram[opening:])


def explain(model: Model, text: str, context: str = "") -> list[ScoredToken]:
    """Each token of `text`, which goes on from `context`, with the end of each sentence."""
    tokenizer = model.options.tokenizer
    text = normalize(text, tokenizer)
    tokens, history = tokenize(text, tokenizer), model.history(context)
    if not len(tokens.ids):
        return []
    text_ids = tokens.ids[1:].tolist()
    ids = np.concatenate([history, model.encode(tokens.words)[text_ids]])
    logprobs, orders = model.score(ids)
    if model.options.smoothing == "add-k":
        positions = np.arange(len(ids))
        since_start = positions - np.maximum.accumulate(np.where(ids == START, positions, 0))
        orders[orders < np.minimum(since_start + 1, model.order)] = 0
    scored = _mask_predicted(model, ids)
    text_spans = iter(locate_tokens(text, [tokens.words[i] for i in text_ids if i not in (START, END)], tokenizer))
    explained, stop = [], 0
    for position, i in enumerate(text_ids, len(history)):
        start, stop = (stop, stop) if i in (START, END) else next(text_spans)
        if scored[position]:
            word, number, logprob = tokens.words[i], int(ids[position]), float(logprobs[position] * LN10)
            spelling = compute_spelling_logprob(len(word.encode())) if number == UNKNOWN else 0.0
            explained.append(ScoredToken(word, number, start, stop, logprob, spelling, int(orders[position])))
    return explained
