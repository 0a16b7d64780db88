"""Finding test items in training text: by a shared run of words, or for a short question, by a line that equals it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from evaluation.scoring.text import split_words

NGRAM_WORDS = 13  # words, as in the GPT-3 paper
MIN_PASSAGE_WORDS = 8  # a passage under LONG words must occur whole, and a question under this must fill its lines
MAX_PASSAGES_PER_NGRAM = 10  # a run found in more distinct passages than this is the benchmark's own template
_MAX_SHORT_LINE_CHARACTERS = 200  # characters
_LABEL = re.compile(r"^\W*(?:q|question|problem|user|human|instruction|prompt)\s*:", re.IGNORECASE)
_OPERATOR = re.compile(r"[+*/=^<>%×÷]|(?<![^\W\d])[-−]")


@dataclass(frozen=True)
class Overlap:
    source: str
    text: str  # the shared words


def find_overlaps(items: Sequence[Sequence[str]], training: Iterable[tuple[str, str]]) -> dict[int, Overlap]:
    """The first overlap of each item, by its index. `training` is (source, text).

    The items are indexed and the training text streams past, so its size costs time but no memory.
    """
    index: ContaminationIndex | None = None
    overlaps: dict[int, Overlap] = {}
    for source, text in training:
        index = index or ContaminationIndex(items)
        for item, shared in index.iter_matches(text, once=True):
            overlaps.setdefault(item, Overlap(source, shared))
    return overlaps


class ContaminationIndex:
    """Test items to look for. An item is its passages, the question first."""

    def __init__(self, items: Sequence[Sequence[str]]) -> None:
        owners: dict[str, list[int]] = defaultdict(list)
        for item, passages in enumerate(items):
            for passage in passages:
                owners[passage].append(item)
        self._ngrams: dict[int, list[list[int]]] = {}  # hash of a run -> the owners of each passage that has it
        self._passage_prefixes: set[int] = set()  # of the passages that must occur whole
        self._questions: dict[str, list[int]] = {}  # the short ones
        for passage, item_indices in owners.items():
            tokens = split_words(passage)
            if len(tokens) < MIN_PASSAGE_WORDS:
                question_items = [item for item in item_indices if items[item][0] == passage]
                # A stem such as "Which is true?" opens different items, and so identifies none of them.
                if tokens and len({tuple(items[item]) for item in question_items}) == 1:
                    self._questions.setdefault(_make_question_key(passage), []).extend(question_items)
                continue
            if len(tokens) < NGRAM_WORDS:
                self._passage_prefixes.add(hash(tuple(tokens[:MIN_PASSAGE_WORDS])))
            for run in set(_hash_ngrams(tokens, min(len(tokens), NGRAM_WORDS))):
                self._ngrams.setdefault(run, []).append(item_indices)
        self._ngrams = {
            run: passages for run, passages in self._ngrams.items() if len(passages) <= MAX_PASSAGES_PER_NGRAM
        }

    def has_overlap(self, text: str) -> bool:
        return any(self.iter_matches(text))

    def iter_matches(self, text: str, once: bool = False) -> Iterator[tuple[int, str]]:
        """(item, the words that it shares with `text`). With `once`, a run that was found is not looked for again."""
        for lines in _iter_short_spans(text) if self._questions else ():
            yield from ((item, " ".join(lines.split())) for item in self._questions.get(_make_question_key(lines), ()))
        tokens, lookup = split_words(text), self._ngrams.pop if once else self._ngrams.get
        has_short_passage = self._passage_prefixes and not self._passage_prefixes.isdisjoint(
            _hash_ngrams(tokens, MIN_PASSAGE_WORDS)
        )
        for size in range(NGRAM_WORDS, (MIN_PASSAGE_WORDS if has_short_passage else NGRAM_WORDS) - 1, -1):
            if self._ngrams.keys().isdisjoint(_hash_ngrams(tokens, size)):
                continue
            for start, run in enumerate(_hash_ngrams(tokens, size)):
                for item_indices in lookup(run, ()):
                    yield from ((item, " ".join(tokens[start : start + size])) for item in item_indices)


def _hash_ngrams(tokens: list[str], size: int) -> Iterator[int]:
    return map(hash, zip(*(tokens[offset:] for offset in range(size)), strict=False))


def _make_question_key(text: str) -> str:
    """Its words and its operators, since "7 + 3" and "7 - 3" are different questions."""
    text = _LABEL.sub("", text)
    return " ".join([*split_words(text), *_OPERATOR.findall(text)])


def _iter_short_spans(text: str) -> Iterator[str]:
    """Each line, and each run of lines, of few enough words to be a short question with its label."""
    recent: list[tuple[str, int]] = []
    for line in text.splitlines():
        if count := len(split_words(line)) if len(line) <= _MAX_SHORT_LINE_CHARACTERS else MIN_PASSAGE_WORDS + 1:
            spans = [*((f"{before}\n{line}", size + count) for before, size in recent), (line, count)]
            recent = [(span, size) for span, size in spans if size <= MIN_PASSAGE_WORDS]
            yield from (span for span, _ in recent)
