"""Embedding texts, and finding the nearest passages in memory."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

import numpy as np
from numpy.typing import NDArray

from inference.encoder.queries import Embed
from inference.protocol import ModelSpec
from webapp.documents.models import Collection, Document, Passage
from webapp.runtime import engine

STORED_DTYPE = np.dtype("<f2")
MAX_EMBEDDED_TOKENS = 256  # the length that most sentence encoders were trained at
SHORTLIST_SIZE = 500


def embed_texts(encoder: ModelSpec, texts: Sequence[str], owner: str = "") -> NDArray[np.float32]:
    """Return a unit vector for each text. They are sent in order of length, so that batches need little padding."""
    order = np.argsort([len(text) for text in texts], kind="stable")
    query = Embed(model=encoder, texts=[texts[index] for index in order], max_tokens=MAX_EMBEDDED_TOKENS, owner=owner)
    vectors = np.array(engine.get_client().query(query).vectors, np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)  # Another server may not normalize them.
    return vectors[np.argsort(order)]


@dataclass(frozen=True)
class VectorIndex:
    """A scan of one bit per dimension selects a shortlist, and only that is compared exactly."""

    ids: NDArray[np.int64]  # of passages, ascending
    vectors: NDArray[np.float16]  # (passages, dimensions)
    mean: NDArray[np.float32]  # (dimensions,)
    codes: NDArray[np.uint64]  # (dimensions / 64, passages): whether each dimension is above its mean

    @classmethod
    def build(cls, ids: NDArray[np.int64], vectors: NDArray[np.float16]) -> Self:
        mean = vectors[:: max(len(vectors) // 1000, 1)].mean(axis=0, dtype=np.float32)
        return cls(ids, vectors, mean, _pack_bits(vectors > mean).T.copy())

    def score_candidates(self, query: NDArray[np.float32], extra_ids: Sequence[int]) -> dict[int, float]:
        """Return the cosine to `query` of the nearest passages, and of those of `extra_ids` that the index has."""
        rows = np.union1d(self._select_shortlist(query), np.searchsorted(self.ids[:-1], extra_ids))
        cosines = self.vectors[rows].astype(np.float32) @ query
        return dict(zip(self.ids[rows].tolist(), cosines.tolist(), strict=True))

    def _select_shortlist(self, query: NDArray[np.float32]) -> NDArray[np.intp]:
        if len(self.ids) <= SHORTLIST_SIZE:
            return np.arange(len(self.ids))
        distances = np.zeros(len(self.ids), np.int32)
        for codes, query_code in zip(self.codes, _pack_bits(query[None] > self.mean)[0], strict=True):
            distances += np.bitwise_count(codes ^ query_code)
        return np.argpartition(distances, SHORTLIST_SIZE)[:SHORTLIST_SIZE]


def _pack_bits(bits: NDArray[np.bool_]) -> NDArray[np.uint64]:
    packed = np.packbits(bits, axis=1)
    return np.pad(packed, [(0, 0), (0, -packed.shape[1] % 8)]).view(np.uint64)


_indexes: dict[int, tuple[datetime, VectorIndex | None]] = {}  # by collection, with the time of its version
_loading_lock = threading.Lock()


def get_vector_index(collection: Collection) -> VectorIndex | None:
    """Return the index of the collection's latest version. Simultaneous first searches load it once."""

    def is_stale() -> bool:
        return collection.pk not in _indexes or _indexes[collection.pk][0] != collection.updated

    if is_stale():
        with _loading_lock:
            if is_stale():
                _indexes[collection.pk] = collection.updated, _load_vector_index(collection.pk)
    return _indexes[collection.pk][1]


def _load_vector_index(collection_id: int) -> VectorIndex | None:
    passages = Passage.objects.filter(collection=collection_id, document__status=Document.Status.CURRENT)
    rows = sorted(passages.exclude(embedding=None).values_list("pk", "embedding"))
    if not rows:
        return None
    ids, embeddings = zip(*rows, strict=True)
    vectors = np.frombuffer(b"".join(embeddings), STORED_DTYPE).reshape(len(ids), -1)
    return VectorIndex.build(np.array(ids, np.int64), vectors)
