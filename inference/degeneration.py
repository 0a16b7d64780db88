"""Detects degenerate model output: empty, repetitive or garbled text. Imports only the standard library."""

import re
from collections.abc import Iterable
from typing import Literal

Degeneration = Literal["empty", "repetition", "garbled"]

MAX_CHARACTERS = 8000  # Only the end of a longer text is examined, since a loop continues to the token limit.
MAX_GARBLED_FRACTION = 0.1
NGRAM_ORDER = 4
MIN_NGRAM_COUNT = 9  # With fewer, one repeated phrase would decide the result.
MIN_DISTINCT_NGRAM_FRACTION = 0.7
MIN_RUN_CHARACTERS = 20

_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han: each character is a word.
_WORD = rf"[{_UNSPACED_SCRIPTS}]|[^\s{_UNSPACED_SCRIPTS}]+"  # Compiling it would add 9 ms to every command.
_GARBLED_CHARACTER = re.compile("[\ufffd\x00-\x08\x0e-\x1f]")
_CHARACTER_RUN = re.compile(r"(.{1,12}?)\1{7,}", re.DOTALL)
_CODE_BLOCK = re.compile(r"```.*?```", re.DOTALL)


def find_degeneration(text: str) -> Degeneration | None:
    """Return how `text` is degenerate, or None if it is not. Truncation alone is not degeneration.

    For a reply that may hold tool calls, pass `inference.messages.format_answer(message)`.
    """
    text = text.strip()[-MAX_CHARACTERS:]
    if not text:
        return "empty"
    garbled_count = len(_GARBLED_CHARACTER.findall(text.rstrip("\ufffd") or text))  # Truncation can split a character.
    if garbled_count > MAX_GARBLED_FRACTION * len(text):
        return "garbled"
    prose = _CODE_BLOCK.sub(" ", text)  # Code repeats itself legitimately, and a loop never closes its block.
    if _has_repeated_ngrams(prose) or _has_character_run(prose):
        return "repetition"
    return None


def is_degenerate(text: str) -> bool:
    return find_degeneration(text) is not None


def count_degenerate(texts: Iterable[str]) -> int:
    return sum(map(is_degenerate, texts))


def _has_repeated_ngrams(text: str) -> bool:
    """Whether the whole text, or its second half, has too few distinct word n-grams. Table borders are no words."""
    words = [word for word in re.findall(_WORD, text.casefold()) if any(map(str.isalnum, word))]
    ngrams = [tuple(words[start : start + NGRAM_ORDER]) for start in range(len(words) - NGRAM_ORDER + 1)]
    return any(
        len(part) >= MIN_NGRAM_COUNT and len(set(part)) < MIN_DISTINCT_NGRAM_FRACTION * len(part)
        for part in (ngrams, ngrams[len(ngrams) // 2 :])
    )


def _has_character_run(text: str) -> bool:
    """Whether a few characters repeat over half of the text, or up to its end over a third of it."""
    for match in _CHARACTER_RUN.finditer(text):
        run_length = len(match[0])
        reaches_end = len(text) - match.end() <= len(match[1])
        if run_length >= max(MIN_RUN_CHARACTERS, len(text) / (3 if reaches_end else 2)):
            return True
    return False
