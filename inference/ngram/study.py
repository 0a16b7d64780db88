"""What order and smoothing do for one corpus."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from inference.errors import Refused
from inference.ngram.estimation import count_corpus, estimate
from inference.ngram.model import Model, find_top_indices
from inference.ngram.options import SMOOTHINGS, Options
from inference.ngram.scoring import evaluate_tokens
from inference.ngram.tokenizing import END, START, Tokens, tokenize

HELD_OUT_FRACTION = 0.1


@dataclass
class Trial:
    smoothing: str
    order: int
    entropy: float
    perplexity: float
    oov_rate: float
    top1: float
    top3: float
    guesses: int


def run_trials(text: str, options: Options, guesses: int = 2000) -> Iterator[Trial]:
    """Train on the first nine tenths of the sentences and test on the rest, for each smoothing and each order."""
    options.check()
    tokens = tokenize(text, options.tokenizer)
    starts = np.flatnonzero(tokens.ids == START)
    if len(starts) < 2:
        raise Refused("The corpus needs at least two sentences, so that one can be held out.")
    cut = starts[int(len(starts) * (1 - HELD_OUT_FRACTION))]
    corpus = count_corpus(Tokens(tokens.words, tokens.ids[:cut]), options)
    held_out = Tokens(tokens.words, tokens.ids[cut:], size=1)  # bits per byte is not reported
    for smoothing in SMOOTHINGS:
        for order in range(1, options.order + 1):
            model = estimate(corpus, replace(options, order=order, smoothing=smoothing))
            result = evaluate_tokens(model, held_out)
            yield Trial(
                smoothing,
                order,
                result.entropy,
                result.perplexity,
                result.oov_rate,
                *measure_accuracy(model, held_out, guesses),
            )


def measure_accuracy(model: Model, tokens: Tokens, guesses: int) -> tuple[float, float, int]:
    """How often the next token is the first guess, and among the first three, at a fixed sample of places.

    An unknown word is always a miss.
    """
    ids = model.encode(tokens.words)[tokens.ids]
    positions = np.random.default_rng(0).permutation(np.flatnonzero(tokens.ids > END))[:guesses]
    first = among_three = 0
    for position in positions.tolist():
        logprobs = model.distribution(ids[max(position - model.order, 0) : position].tolist())
        logprobs[: END + 1] = -np.inf
        best = find_top_indices(logprobs, 3).tolist()
        first += ids[position] in best[:1]
        among_three += ids[position] in best
    return first / max(len(positions), 1), among_three / max(len(positions), 1), len(positions)
