"""How well any model predicts a text, in the units that people compare."""

import math
from dataclasses import dataclass
from typing import Self


@dataclass
class PerplexityResult:
    perplexity: float
    entropy: float  # bits per token
    bits_per_byte: float  # with the spelling of unknown words: the one figure that compares any two models
    tokens: int
    oov: int
    oov_rate: float
    perplexity_without_oov: float
    bytes: int
    unseen: str | None = None  # the first n-gram that has no probability, which makes the figures infinite

    @classmethod
    def from_logprob(
        cls,
        logprob: float,
        tokens: int,
        size: int,
        oov: int = 0,
        known_logprob: float | None = None,
        spelling_logprob: float = 0,
        unseen: str | None = None,
    ) -> Self:
        """From the natural log-probability of a text of `size` bytes."""
        in_vocabulary_logprob = logprob if known_logprob is None else known_logprob
        return cls(
            perplexity=_compute_perplexity(logprob, tokens),
            entropy=abs(logprob) / tokens / math.log(2),
            bits_per_byte=abs(logprob + spelling_logprob) / size / math.log(2),
            tokens=tokens,
            oov=oov,
            oov_rate=oov / tokens,
            perplexity_without_oov=_compute_perplexity(in_vocabulary_logprob, max(tokens - oov, 1)),
            bytes=size,
            unseen=unseen,
        )


def _compute_perplexity(logprob: float, tokens: int) -> float:
    try:
        return math.exp(-logprob / tokens)
    except OverflowError:
        return math.inf
