"""Hybrid search: full-text scores, joined with the cosines of embeddings where the collection has an encoder."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from inference.errors import Busy, Unavailable
from webapp.documents import fulltext
from webapp.documents.limits import MAX_QUERY_CHARACTERS
from webapp.documents.models import Collection, Document, Passage

logger = logging.getLogger(__name__)
FULLTEXT_CANDIDATES = 200
FULLTEXT_WEIGHT = 0.5

# The engine embeds the query while the database searches.
_embedding_threads = ThreadPoolExecutor(16, "query-embedding")


@dataclass(frozen=True)
class SearchResult:
    passage: Passage
    score: float  # at most 1, and comparable only among the results of one query

    def to_json(self) -> dict[str, Any]:
        passage = self.passage
        return {"text": passage.text, "source": passage.document.path, "heading": passage.heading, "score": self.score}


def search_passages(collection_id: int, query: str, limit: int, owner: str = "") -> list[SearchResult]:
    """Return up to `limit` passages of the collection's latest version, best first."""
    collection = Collection.objects.select_related("encoder").filter(pk=collection_id).first()
    if collection is None or not query.strip():
        return []
    scores = _score_passages(collection, _shorten_query(query), owner)
    ranked_ids = sorted(scores, key=scores.__getitem__, reverse=True)
    current = Passage.objects.filter(document__status=Document.Status.CURRENT).select_related("document")
    results: list[SearchResult] = []
    # Candidates that an import in progress has written or replaced are passed over.
    for start in range(0, len(ranked_ids), limit):
        batch = ranked_ids[start : start + limit]
        passages = current.defer("terms", "embedding").in_bulk(batch)
        results += [SearchResult(passages[pk], scores[pk]) for pk in batch if pk in passages]
        if len(results) >= limit:
            break
    return results[:limit]


def _shorten_query(query: str) -> str:
    """Keep both ends of a long message, since its question may be at either."""
    if len(query) <= MAX_QUERY_CHARACTERS:
        return query
    half = MAX_QUERY_CHARACTERS // 2
    return f"{query[-half:]}\n{query[:half]}"


def _score_passages(collection: Collection, query: str, owner: str) -> dict[int, float]:
    def score_terms() -> dict[int, float]:
        scores = fulltext.search_collection(collection, query, FULLTEXT_CANDIDATES)
        best = max(scores.values(), default=0) or 1
        return {pk: score / best for pk, score in scores.items()}

    if collection.encoder is None:
        return score_terms()
    from webapp.documents import vectors  # It loads numpy, which start-up does without.

    embedding = _embedding_threads.submit(vectors.embed_texts, collection.encoder.to_spec(), [query], owner)
    term_scores = score_terms()
    index = vectors.get_vector_index(collection)
    try:
        [query_vector] = embedding.result()
    except (Busy, Unavailable) as error:
        logger.warning("Searching %s by full text alone, since its encoder failed: %s", collection, error)
        return term_scores
    cosines = index.score_candidates(query_vector, list(term_scores)) if index else {}
    return _combine_scores(term_scores, cosines)


def _combine_scores(term_scores: dict[int, float], cosines: dict[int, float]) -> dict[int, float]:
    """Return a weighted sum. Cosines are scaled to [0, 1] first, since each encoder has its own range."""
    lowest = min(cosines.values(), default=0)
    spread = max(cosines.values(), default=0) - lowest or 1
    return {
        pk: FULLTEXT_WEIGHT * term_scores.get(pk, 0) + (1 - FULLTEXT_WEIGHT) * (cosine - lowest) / spread
        for pk, cosine in cosines.items()
    }
