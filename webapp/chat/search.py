"""Searching a user's chats. A chat matches if each word is somewhere in its title or its messages."""

import re
import unicodedata
from bisect import bisect_right
from dataclasses import dataclass

from webapp.accounts.models import User
from webapp.chat.models import Conversation, Message
from webapp.chat.search_index import TEXTS, TITLES
from webapp.chat.search_index import install as install  # the first migration finds it here
from webapp.storage.search_terms import has_unspaced_script, normalize_text

MAX_QUERY_WORDS, PAGE_SIZE = 12, 40
MIN_PREFIX_LENGTH = 3
WORD = re.compile(r"[^\W_]+")


@dataclass
class SearchResult:
    conversation: Conversation
    message: int | None = None
    excerpt: tuple[str, str, str] | None = None  # before the match, the match, and after it


def search_conversations(user: User, query: str, start: int = 0) -> tuple[list[SearchResult], int]:
    """A page of results, and how many there are in all. Matching titles come first, and then the newest chats."""
    words = WORD.findall(unicodedata.normalize("NFC", query[:500]))[:MAX_QUERY_WORDS]
    if not words:
        return [], 0
    matches = [_find_matches(user, word, word == words[-1] and len(word) >= MIN_PREFIX_LENGTH) for word in words]
    titled = set.intersection(*(titles for titles, _ in matches))
    anywhere = set.intersection(*(titles | texts for titles, texts in matches))
    page = [*sorted(titled, reverse=True), *sorted(anywhere - titled, reverse=True)][start : start + PAGE_SIZE]
    rows = Conversation.objects.filter(owner=user).only("title", "pinned").in_bulk(page)
    results = {pk: SearchResult(rows[pk]) for pk in page if pk in rows}
    _add_excerpts(results, words)
    return list(results.values()), len(anywhere)


def _find_matches(user: User, word: str, prefix: bool) -> tuple[set[int], set[int]]:
    """The conversations with the word in their title, and those with it in a message."""
    if not has_unspaced_script(word):  # An index of words cannot find the others.
        return TITLES.find_conversations(user.pk, word, prefix), TEXTS.find_conversations(user.pk, word, prefix)
    titles = Conversation.objects.filter(owner=user, title__icontains=word).values_list("pk", flat=True)
    texts = Message.objects.filter(conversation__owner=user, text__icontains=word)
    return set(titles), set(texts.values_list("conversation_id", flat=True))


def _add_excerpts(results: dict[int, SearchResult], words: list[str]) -> None:
    """Give each result an excerpt from the newest of its messages that have the most `words`."""
    terms = sorted(set(map(normalize_text, words)), key=len, reverse=True)
    pattern = re.compile("|".join(("" if has_unspaced_script(term) else r"\b") + re.escape(term) for term in terms))
    best_counts = dict.fromkeys(results, 0)
    messages = Message.objects.filter(conversation__in=list(results)).order_by("-pk")
    for conversation, pk, text in messages.values_list("conversation_id", "pk", "text").iterator():
        if best_counts[conversation] == len(terms):
            continue
        normalized = normalize_text(text)
        count = sum(term in normalized for term in terms)
        if count > best_counts[conversation] and (match := pattern.search(normalized)):
            best_counts[conversation] = count
            start, end = (_find_original_offset(text, offset) for offset in match.span())
            results[conversation].message, results[conversation].excerpt = pk, _make_excerpt(text, start, end)


def _find_original_offset(text: str, normalized_offset: int) -> int:
    """Return the offset in `text` that corresponds to one in its normalized form, whose length may differ."""
    lengths = range(len(text) + 1)
    return bisect_right(lengths, normalized_offset, key=lambda length: len(normalize_text(text[:length]))) - 1


def _make_excerpt(text: str, start: int, end: int) -> tuple[str, str, str]:
    before = text[max(0, start - 24) : start]
    return before if start <= 24 else "…" + before.split(" ", 1)[-1], text[start:end], text[end : end + 80]
