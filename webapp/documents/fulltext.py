"""The full-text index of passages: FTS5 on SQLite, and GIN on PostgreSQL. The database keeps it up to date."""

import math
import sqlite3
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from django.db import connection

from webapp.storage.search_terms import split_terms

if TYPE_CHECKING:
    from webapp.documents.models import Collection

MAX_QUERY_TERMS = 48
MAX_TERM_LENGTH = 100
MAX_SCORED_PASSAGES = 4_000
# Nearly every English passage has these words, so they change no ranking and would make a search read the whole index.
_STOP_WORDS_TEXT = """a an and are as at be been by can could did do does for from had has have how i in into is it its
me my of on or s t that the their there this to was we were what when where which who whom why will with would you"""
STOP_WORDS = frozenset(_STOP_WORDS_TEXT.split())

# `terms` is normalized already. The ascii tokenizer only splits it at spaces, and porter stems English words.
_FTS5_TOKENIZER = "tokenize='porter ascii'"
# The high half of a rowid is the collection, so that a search reads only that collection's range of the index.
_SQLITE_INSTALL = (
    f"CREATE VIRTUAL TABLE documents_passage_index USING fts5(terms, content='', {_FTS5_TOKENIZER})",
    """INSERT INTO documents_passage_index(rowid, terms)
       SELECT (collection_id << 32) + id, terms FROM documents_passage ORDER BY 1""",
    """CREATE TRIGGER documents_passage_index_add AFTER INSERT ON documents_passage BEGIN
       INSERT INTO documents_passage_index(rowid, terms) VALUES ((new.collection_id << 32) + new.id, new.terms); END""",
    """CREATE TRIGGER documents_passage_index_remove AFTER DELETE ON documents_passage BEGIN
       INSERT INTO documents_passage_index(documents_passage_index, rowid, terms)
       VALUES ('delete', (old.collection_id << 32) + old.id, old.terms); END""",
)
_SQLITE_UNINSTALL = (
    "DROP TRIGGER documents_passage_index_add",
    "DROP TRIGGER documents_passage_index_remove",
    "DROP TABLE documents_passage_index",
)
_SQLITE_SEARCH = """
    SELECT rowid & 0xFFFFFFFF, -bm25(documents_passage_index) AS score FROM documents_passage_index
    WHERE documents_passage_index MATCH %s AND rowid BETWEEN %s AND %s ORDER BY score DESC LIMIT %s
"""
_SQLITE_COUNT = "SELECT count(*) FROM documents_passage_index(%s) WHERE rowid BETWEEN %s AND %s"

_POSTGRESQL_INSTALL = (
    """ALTER TABLE documents_passage
       ADD COLUMN lexemes tsvector GENERATED ALWAYS AS (to_tsvector('english', terms)) STORED""",
    "CREATE INDEX documents_passage_index ON documents_passage USING gin (lexemes)",
)
_POSTGRESQL_UNINSTALL = ("ALTER TABLE documents_passage DROP COLUMN lexemes",)
# ts_rank ignores how rare a term is, so each term is ranked alone and weighted by BM25's inverse document frequency.
_POSTGRESQL_SEARCH = """
    WITH queries AS MATERIALIZED (
        SELECT plainto_tsquery('english', term) AS query, weight
        FROM unnest(%(terms)s::text[], %(weights)s::float8[]) AS terms(term, weight)
    )
    SELECT id, (SELECT sum(weight * ts_rank(lexemes, query)) FROM queries) AS score FROM documents_passage
    WHERE collection_id = %(collection_id)s AND lexemes @@ to_tsquery('english', %(candidates)s)
    ORDER BY score DESC, id LIMIT %(limit)s
"""
_POSTGRESQL_COUNT = """
    SELECT count(*) FROM documents_passage WHERE collection_id = %s AND lexemes @@ plainto_tsquery('english', %s)
"""


def install(apps: Any, editor: Any) -> None:
    for statement in _POSTGRESQL_INSTALL if editor.connection.vendor == "postgresql" else _SQLITE_INSTALL:
        editor.execute(statement, None)


def uninstall(apps: Any, editor: Any) -> None:
    for statement in _POSTGRESQL_UNINSTALL if editor.connection.vendor == "postgresql" else _SQLITE_UNINSTALL:
        editor.execute(statement, None)


def format_terms(text: str) -> str:
    """Return the value of `Passage.terms` for `text`."""
    return " ".join(split_terms(text))


def search_collection(collection: "Collection", query: str, limit: int) -> dict[int, float]:
    """Return the scores of up to `limit` passages by id, best first. They need not all be current."""
    counts = {term: _count_passages(collection.pk, collection.updated, term) for term in _select_query_terms(query)}
    terms = sorted(filter(counts.__getitem__, counts), key=counts.__getitem__)
    if not terms:
        return {}
    # Scoring takes most of the time, so only the passages that have one of the rarest terms are scored.
    rare_terms = terms
    if collection.passage_count > MAX_SCORED_PASSAGES:
        rare_terms = terms[
            : max(bisect_right(list(accumulate(map(counts.__getitem__, terms))), MAX_SCORED_PASSAGES), 1)
        ]
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            weights = [_compute_idf(counts[term], collection.passage_count) for term in terms]
            values: dict[str, Any] = {
                "terms": terms,
                "weights": weights,
                "candidates": " | ".join(rare_terms),
                "limit": limit,
            }
            cursor.execute(_POSTGRESQL_SEARCH, values | {"collection_id": collection.pk})
        else:
            match = _format_fts5_query(terms)
            if rare_terms != terms:  # This also counts the rare terms twice in the score.
                match = f"({_format_fts5_query(rare_terms)}) AND ({match})"
            cursor.execute(_SQLITE_SEARCH, [match, *_get_rowid_range(collection.pk), limit])
        return dict(cursor.fetchall())


@lru_cache(maxsize=20_000)
def _count_passages(collection_id: int, updated: datetime, term: str) -> int:
    """Return how many passages have `term`. `updated` is part of the cache key: it changes with each version."""
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(_POSTGRESQL_COUNT, [collection_id, term])
        else:
            cursor.execute(_SQLITE_COUNT, [_format_fts5_query([term]), *_get_rowid_range(collection_id)])
        return cursor.fetchone()[0]


def _compute_idf(match_count: int, passage_count: int) -> float:
    return math.log(1 + (max(passage_count - match_count, 0) + 0.5) / (match_count + 0.5))


def _get_rowid_range(collection_id: int) -> tuple[int, int]:
    return collection_id << 32, ((collection_id + 1) << 32) - 1


def rank_texts(texts: Sequence[str], query: str) -> list[int]:
    """Return the indexes of the `texts` that match `query`, best first. Nothing is stored."""
    terms = _select_query_terms(query)
    if not terms:
        return []
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE VIRTUAL TABLE texts USING fts5(terms, content='', {_FTS5_TOKENIZER})")
        database.executemany("INSERT INTO texts(rowid, terms) VALUES (?, ?)", enumerate(map(format_terms, texts)))
        rows = database.execute("SELECT rowid FROM texts(?) ORDER BY rank", [_format_fts5_query(terms)])
        return [index for (index,) in rows]


def _select_query_terms(query: str) -> list[str]:
    terms = dict.fromkeys(split_terms(query))
    return [term for term in terms if term not in STOP_WORDS and len(term) <= MAX_TERM_LENGTH][:MAX_QUERY_TERMS]


def _format_fts5_query(terms: list[str]) -> str:
    """Terms hold only letters, digits and marks, so quoting them leaves no operator."""
    return " OR ".join(f'"{term}"' for term in terms)
