"""What can be asked of an encoder."""

from dataclasses import dataclass

from pydantic import Field

from inference.protocol import Query

MASK = "[MASK]"  # whatever the model's own mask token is


class FillMask(Query[list[list[tuple[str, float]]]]):
    """For each MASK in the text, the likeliest tokens with their probabilities, best first."""

    name = "fill_mask"
    text: str
    count: int = Field(5, ge=1, le=200)


class Follows(Query[float]):
    """The probability that the second text comes straight after the first."""

    name = "follows"
    first: str
    second: str


@dataclass(slots=True)
class Embeddings:
    vectors: list[list[float]]  # one of unit length for each text
    tokens: int  # in all the texts


class Embed(Query[Embeddings]):
    """A sentence vector for each text. A text that is longer than the context raises ContextFull."""

    name = "embed"
    texts: list[str] = Field(min_length=1, max_length=2048)
    max_tokens: int | None = Field(default=None, ge=8)  # truncate each text to this, or to the context, instead


class Similarity(Query[list[list[float]]]):
    """The cosine between each two texts' sentence vectors."""

    name = "similarity"
    texts: list[str] = Field(min_length=1, max_length=64)


@dataclass(slots=True)
class WordSenses:
    cosines: list[list[float]]  # between the word's contextual vectors in each two texts
    # For the input layer and each later one, a point for each text. Distances approximate those of the unit vectors.
    layers: list[list[tuple[float, float]]]


class Senses(Query[WordSenses]):
    """One word's vectors in several texts, at its first place in each."""

    name = "senses"
    word: str
    texts: list[str] = Field(min_length=1, max_length=64)
