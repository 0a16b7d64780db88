"""The lab's questions for n-gram models, beyond those of the common protocol. LLMs answer two of them too."""

from dataclasses import dataclass

from pydantic import Field

from inference.perplexity import PerplexityResult
from inference.protocol import Query


@dataclass(slots=True)
class Prediction:
    word: str
    probability: float
    insertion: str  # what takes the place of the prefix: the word, with the spaces that it needs on either side


@dataclass(slots=True)
class Completions:
    guesses: list[Prediction]


class Complete(Query[Completions]):
    """The likeliest words after `text` that begin with `prefix`, with their probabilities."""

    name = "complete"
    text: str
    prefix: str
    count: int = Field(5, ge=1, le=200)


@dataclass(slots=True)
class Explained:
    text: str  # with the space before it; empty for the end of a sentence
    logprob: float
    spelling: float = 0  # what spelling out an unknown word adds
    order: int | None = None
    ngram: str = ""  # the one that supplied it or, where the probability is 0, the one that was never seen


class Explain(Query[list[list[Explained]]]):
    """The tokens of each text."""

    name = "explain"
    texts: list[str]


class Evaluate(Query[PerplexityResult]):
    name = "evaluate"
    text: str


@dataclass(slots=True)
class Correction:
    start: int  # where the typed word stands in the text
    stop: int
    typed: str
    known: bool  # whether the typed word is in the vocabulary
    suggestions: list[tuple[str, float]]  # best first, each with the probability that it was meant


class Correct(Query[list[Correction]]):
    """The words of a text that are probably misspelt, given those around them."""

    name = "correct"
    text: str
