"""Repairing a reply by removing sentences and inserting known ones, until it passes a rubric's checks in code.

A small teacher seldom meets several rules at once, but it can write a sentence that meets one.
"""

import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

SENTENCES_TRIED = 4  # for each criterion, in one reply
# A full stop ends no sentence after a list item's number, or inside an abbreviation such as "e.g.".
_SENTENCE_END = r"(?:(?<!:\s\d)(?<!\.[a-z])[.!?]+[\"”)]*(?:\s+|\Z)|[。！？]\s*)"
_SENTENCE = re.compile(rf"(?:\d+\.\s+)?.+?(?:{_SENTENCE_END}|\n+|\Z)", re.DOTALL)
_ENDS_SENTENCE = re.compile(rf"[^\d\s].*{_SENTENCE_END}\Z", re.DOTALL)
_OPENING_SENTENCE = re.compile(r"\b(hello|hi|dear|thanks?|sorry|apolog\w+)\b", re.IGNORECASE)


class Faults(NamedTuple):
    """Names of criteria."""

    failed: frozenset[str]
    # Those that do not apply but whose content the reply has, word limits that it nearly reaches, and "(off topic)".
    undesirable: frozenset[str] = frozenset()

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.failed), len(self.undesirable)


FaultFinder = Callable[[str], Faults]


def split_sentences(text: str) -> list[str]:
    """Return the sentences and lines of `text`, each with the white space after it."""
    return _SENTENCE.findall(text.strip())


def drop_unfinished_sentence(text: str) -> str:
    """Return a truncated `text` up to the end of its last complete sentence."""
    sentences = split_sentences(text)
    while sentences and not _ENDS_SENTENCE.search(sentences[-1]):
        sentences.pop()
    return _join(sentences)


def sort_by_typicality(sentences: Sequence[str]) -> list[str]:
    """Return `sentences`, starting with those whose words the others share most, which are the least odd."""
    words = {sentence: set(re.findall(r"\w+", sentence.lower())) for sentence in sentences}

    def sum_overlaps(sentence: str) -> float:
        return sum(len(words[sentence] & other) / (len(words[sentence] | other) or 1) for other in words.values())

    return sorted(words, key=sum_overlaps, reverse=True)


def edit_reply(
    text: str,
    find_faults: FaultFinder,
    insertions: Mapping[str, Sequence[str]],
    generator: random.Random,
    leading_names: Collection[str] = (),
) -> str | None:
    """Return the edit of `text` that keeps most of it and fails no criterion, or None if there is none.

    `insertions` maps a criterion's name to sentences that each meet it. Those of `leading_names` go first.
    """
    choices = {
        name: generator.sample(sentences, min(SENTENCES_TRIED, len(sentences)))
        for name, sentences in sorted(insertions.items())
    }
    best_text, best_count = None, 0
    for body in _iter_bodies(split_sentences(text)):
        edited = _join(_insert_sentences(body, find_faults, choices, leading_names))
        faults = find_faults(edited)
        if faults.failed or not edited:
            continue
        if not faults.undesirable:
            return edited
        if best_text is None or len(faults.undesirable) < best_count:
            best_text, best_count = edited, len(faults.undesirable)
    return best_text


def _iter_bodies(sentences: list[str]) -> Iterator[list[str]]:
    """Yield the parts of a reply to keep: all of it, all but one sentence, then ever shorter beginnings."""
    yield sentences
    without_one = [sentences[:index] + sentences[index + 1 :] for index in reversed(range(len(sentences)))]
    beginnings = [sentences[:count] for count in range(len(sentences) - 2, 0, -1)]
    yield from (body for body in without_one + beginnings if body and _ENDS_SENTENCE.search(body[-1]))


def _insert_sentences(
    body: list[str], find_faults: FaultFinder, choices: Mapping[str, Sequence[str]], leading_names: Collection[str]
) -> list[str]:
    """For each failed criterion, insert the sentence that leaves the fewest faults, where it leaves the fewest."""
    sentences = body
    for name, options in choices.items():
        if name not in find_faults(_join(sentences)).failed:
            continue
        candidates = [
            [*sentences[:index], option, *sentences[index:]]
            for option in options
            for index in _list_insertion_indices(option, len(sentences), name in leading_names)
        ]
        scored = [(find_faults(_join(candidate)), candidate) for candidate in candidates]
        passing = [(faults.counts, candidate) for faults, candidate in scored if name not in faults.failed]
        if passing:
            sentences = min(passing, key=lambda entry: entry[0])[1]
    return sentences


def _list_insertion_indices(sentence: str, sentence_count: int, is_leading: bool) -> list[int]:
    indices = [sentence_count, max(0, sentence_count - 1), 0]
    return [0, 1, *indices] if is_leading or _OPENING_SENTENCE.search(sentence) else indices


def _join(sentences: Sequence[str]) -> str:
    return "".join(sentence if sentence[-1].isspace() else f"{sentence} " for sentence in sentences).strip()
