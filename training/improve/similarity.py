"""How alike tokens are in meaning, by the model's own embeddings."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize

SIMILAR = 0.3  # the cosine above which a token counts, in part, as another
# What a model would write after all of these are its words for a manner of writing, such as "formal" or "vague".
OPENINGS = "The answer that she wrote was very", "His reply sounded rather", "The tone of this text is"
DESCRIPTIVE_WORDS, TONE_AXES = 300, 96
_ROWS_AT_ONCE = 8192


def find_descriptive_words(tokenizer: Any, next_logits: Callable[[list[int]], Tensor]) -> list[int]:
    logits = torch.stack([next_logits(tokenizer.encode(opening)) for opening in OPENINGS]).sum(0)[: len(tokenizer)]
    return logits.topk(min(DESCRIPTIVE_WORDS, len(logits))).indices.tolist()


class Similarity:
    """Cosines of whitened embeddings. Otherwise a few directions that encode frequency make common tokens alike."""

    def __init__(self, embeddings: Tensor) -> None:
        self._embeddings = embeddings.detach()
        sample = self._embeddings[:: 1 + len(embeddings) // 50_000].float()
        self._mean = sample.mean(0)
        variances, axes = torch.linalg.eigh((sample - self._mean).T @ (sample - self._mean))
        self._whitening = axes / variances.clamp(min=1e-6 * variances.max()).sqrt()

    def to_words(self, words: list[int]) -> sparse.csr_array:
        """(vocabulary, words): 1 for the word itself, less for its other forms and synonyms, and 0 for most tokens."""
        cosines = self._iter_projections(self._normalize_rows(self._embeddings[words]))
        return sparse.vstack([sparse.csr_array(((part - SIMILAR) / (1 - SIMILAR)).clip(min=0)) for part in cosines])

    def compute_tone_axes(self, descriptive: list[int]) -> np.ndarray:
        """(vocabulary, axes): each token along the principal axes of the descriptive words, scaled by their spread."""
        anchors = self._normalize_rows(self._embeddings[descriptive])
        _, spreads, axes = torch.linalg.svd(anchors - anchors.mean(0), full_matrices=False)
        return np.concatenate(list(self._iter_projections((spreads[:, None] * axes)[:TONE_AXES])))

    def _iter_projections(self, directions: Tensor) -> Iterator[np.ndarray]:
        for rows in self._embeddings.split(_ROWS_AT_ONCE):
            yield (self._normalize_rows(rows) @ directions.T).cpu().numpy()

    def _normalize_rows(self, rows: Tensor) -> Tensor:
        return normalize((rows.float() - self._mean) @ self._whitening, dim=1)
