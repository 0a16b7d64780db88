"""What the engine asks of an encoder, whether it is a transformer or an ELMo."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from inference.errors import ContextFull, Unsupported

TokenPredictions = list[tuple[str, float]]  # tokens with their probabilities, best first


class Encoder(ABC):
    family = "transformers"  # what runs it, as the catalog shows
    name: str
    model: nn.Module
    context_length: int

    @abstractmethod
    def fill_masks(self, segments: list[str], count: int) -> list[TokenPredictions]:
        """The likeliest tokens for the gap between each two pieces of a text."""

    @abstractmethod
    def embed_sentences(self, texts: list[str], max_tokens: int | None = None) -> tuple[Tensor, int]:
        """Return the vectors (texts, width) of `texts`, each truncated to `max_tokens`, and their token count."""

    @abstractmethod
    def compute_layer_states(self, text: str) -> tuple[Tensor, list[tuple[int, int]]]:
        """Each token's vectors, (1 + layers, tokens, width), and its span in the text.

        The first is the input layer, which knows neither the context nor the position.
        """

    @abstractmethod
    def combine_layers(self, layers: Tensor) -> Tensor:
        """One contextual vector from those of all layers, which lie along the first dimension."""

    def predict_next_sentence(self, first: str, second: str) -> float:
        """The probability that the second text comes straight after the first."""
        raise Unsupported(f"{self.name} has no next-sentence head. BERT itself has one.")

    def check_length(self, tokens: int) -> None:
        if tokens > self.context_length:
            raise ContextFull(f"The text has {tokens:,} tokens, and {self.name} reads {self.context_length:,} at most.")
