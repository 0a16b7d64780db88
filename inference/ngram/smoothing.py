"""Counts to probabilities.

All four methods have one form, which is also what ARPA files can hold:

    P(w | h) = kept(h w) / total(h) + released(h) / total(h) * P(w | h without its first word)

with the uniform distribution at the bottom. They differ in what each n-gram keeps and what its context releases.
"""

from collections.abc import Iterator

import numpy as np

from inference.ngram.arrays import Array
from inference.ngram.counting import Counts, count_word_bits
from inference.ngram.options import Options

FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])


def estimate_discounts(counts: Array) -> Array:
    """What modified Kneser-Ney takes from counts of 0, 1, 2 and more (Chen and Goodman 1998, equation 26)."""
    n = np.bincount(np.minimum(counts, 5), minlength=6)
    if not n[1:4].all():
        return FALLBACK_DISCOUNTS
    j = np.arange(1, 4)
    amounts = j - (j + 1) * n[1] / (n[1] + 2 * n[2]) * n[2:5] / n[1:4]
    return np.array([0, *amounts]) if (amounts > 0).all() else FALLBACK_DISCOUNTS


def _compute_effective_counts(level: Counts, above: Counts | None, smoothing: str) -> Array:
    """The highest order, and n-grams that cannot grow to the left because they begin with <s>, use plain counts."""
    if above is None or smoothing in ("mle", "witten-bell"):
        return level.counts
    if smoothing == "kneser-ney":  # how many different words come before it
        counts = np.bincount(above.suffixes, minlength=len(level.keys))
    else:  # add-k falls back on the uniform distribution, not on shorter contexts
        counts = np.zeros_like(level.counts)
    counts[level.opening] = level.counts[level.opening]
    return counts


def smooth(levels: list[Counts], predictable: Array, options: Options) -> Iterator[tuple[Array, Array]]:
    """For each order: the probability of each n-gram, and the back-off weight of each context."""
    size, bits = int(predictable.sum()), count_word_bits(len(predictable))
    lower = np.array([1 / size])
    for level, above in zip(levels, [*levels[1:], None], strict=True):
        contexts = level.keys >> bits
        counts = _compute_effective_counts(level, above, options.smoothing)
        mass = counts.astype(np.float64)
        total = np.bincount(contexts, mass, len(lower)).astype(np.float64, copy=False)
        if options.smoothing == "kneser-ney":
            discounts = estimate_discounts(counts).take(counts, mode="clip")
            mass -= discounts
            released = np.bincount(contexts, discounts, len(lower))
        else:
            if options.smoothing == "witten-bell":
                released = np.bincount(contexts, counts > 0, len(lower))
            else:
                released = np.full(len(lower), options.k * size if options.smoothing == "add-k" else 0.0)
            total += released
        unseen = total == 0
        total[unseen] = 1
        weights = released / total
        weights[unseen] = 1
        mass /= total[contexts]
        mass += weights[contexts] * lower.take(level.suffixes)
        lower = mass * predictable if level is levels[0] else mass
        yield lower, weights
