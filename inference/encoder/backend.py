"""Encoders in the engine."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from inference.backend import Backend, raise_if_disconnected
from inference.encoder.base import Encoder, TokenPredictions
from inference.encoder.bert import Bert
from inference.encoder.elmo import BiLm, Elmo, is_elmo
from inference.encoder.queries import MASK, Embed, Embeddings, FillMask, Follows, Senses, Similarity, WordSenses
from inference.errors import ContextFull, Refused, Unsupported
from inference.llm import loading
from inference.ngram.prose import find_word
from inference.protocol import Describe, ModelInfo, ModelSpec

EMBED_CHUNK_CHARACTERS = 8000  # characters; other requests get their turn in between
MAX_TOKEN_CHARACTERS = 100  # on average. A text that is longer still is refused without being tokenized.


def load(spec: ModelSpec) -> "EncoderBackend":
    if spec.quantize != "none":
        raise Unsupported(f"{spec.name} is an encoder, and encoders are not quantized. Add it without quantization.")
    directory = loading.locate(spec.source)
    return EncoderBackend(
        Elmo(spec.name, BiLm.load(directory).to(loading.get_device())) if is_elmo(directory) else Bert.load(spec)
    )


def estimate_bytes(spec: ModelSpec) -> int:
    return sum(file.stat().st_size for file in loading.locate(spec.source).glob("*.safetensors"))


class EncoderBackend(Backend):
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.memory_bytes = sum(parameter.nbytes for parameter in encoder.model.parameters())
        self._lock = threading.Lock()

    @contextmanager
    def _lock_for_inference(self) -> Iterator[None]:
        """One pass at a time, since each already uses every core."""
        with self._lock, torch.inference_mode():
            yield

    def describe(self, query: Describe) -> ModelInfo:
        parameters = list(self.encoder.model.parameters())
        return ModelInfo(
            context_length=self.encoder.context_length,
            logprobs=False,
            serving_path=self.encoder.family,
            parameters=sum(parameter.numel() for parameter in parameters),
            memory_bytes=self.memory_bytes,
            device=parameters[0].device.type,
        )

    def fill_mask(self, query: FillMask) -> list[TokenPredictions]:
        segments = re.split(re.escape(MASK), query.text, flags=re.IGNORECASE)
        if len(segments) == 1:
            raise Refused(f"Write {MASK} where the missing word goes.")
        with self._lock_for_inference():
            return self.encoder.fill_masks(segments, query.count)

    def follows(self, query: Follows) -> float:
        with self._lock_for_inference():
            return self.encoder.predict_next_sentence(query.first, query.second)

    def embed(self, query: Embed) -> Embeddings:
        encoder, max_characters = self.encoder, max(map(len, query.texts))
        if not query.max_tokens and max_characters > MAX_TOKEN_CHARACTERS * encoder.context_length:
            limit = f"{encoder.name} reads {encoder.context_length:,} tokens at most"
            raise ContextFull(f"The text has {max_characters:,} characters, and {limit}.")
        max_tokens = query.max_tokens and min(query.max_tokens, encoder.context_length)
        embeddings = Embeddings([], 0)
        for texts in _split_texts(query.texts):
            raise_if_disconnected()
            with self._lock_for_inference():
                vectors, tokens = encoder.embed_sentences(texts, max_tokens)
            embeddings.vectors += normalize(vectors).tolist()
            embeddings.tokens += tokens
        return embeddings

    def similarity(self, query: Similarity) -> list[list[float]]:
        with self._lock_for_inference():
            return _compute_cosines(self.encoder.embed_sentences(query.texts)[0])

    def senses(self, query: Senses) -> WordSenses:
        with self._lock_for_inference():
            layers = torch.stack(
                [self._embed_word(text, query.word) for text in query.texts], 1
            )  # (layers, texts, width)
            return WordSenses(_compute_cosines(self.encoder.combine_layers(layers)), _reduce_to_planes(layers))

    def _embed_word(self, text: str, word: str) -> Tensor:
        """The word's vector in each layer: the mean of its tokens'."""
        layers, spans = self.encoder.compute_layer_states(text)
        first, last = find_word(word, text) or (0, 0)
        if not (indices := [i for i, (start, stop) in enumerate(spans) if start < last and stop > first]):
            raise Refused(f"“{word}” does not occur in “{text[:80]}”.")
        return layers[:, indices].mean(1)


def _split_texts(texts: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text) + 1
        if size >= EMBED_CHUNK_CHARACTERS or stop == len(texts):
            yield texts[start:stop]
            start, size = stop, 0


def _compute_cosines(vectors: Tensor) -> list[list[float]]:
    unit = normalize(vectors)
    return (unit @ unit.T).clamp(-1, 1).tolist()


def _reduce_to_planes(layers: Tensor) -> list[list[tuple[float, float]]]:
    """Each layer's unit vectors along their first two principal components.

    Those have no fixed orientation, so each layer is turned to lie closest to the one before (orthogonal Procrustes).
    """
    planes: list[Tensor] = []
    for vectors in normalize(layers.double().cpu(), dim=-1):
        left, spread, _ = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
        points = pad(left * spread, (0, 1))[:, :2]
        if len(planes) > 1:
            left, _, right = torch.linalg.svd(points.T @ planes[-1])
            points = points @ left @ right
        planes.append(points)
    return [[(x, y) for x, y in points.tolist()] for points in planes]
