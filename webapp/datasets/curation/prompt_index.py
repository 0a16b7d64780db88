"""Finding the prompts that repeat a test case, exactly or nearly. Only the user's own text is compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

from inference.passages import split_passages
from training.records import Record

MIN_SIMILARITY = 0.65  # the Jaccard similarity of two prompts' words and word pairs
MIN_DISTINCTIVE_SHARE = 0.6  # of a case's distinctive words and word pairs, which the other prompt must contain
MAX_CASES_PER_FEATURE = 2  # A word or word pair in more cases is part of a template, and identifies none of them.
# A word, a character of a script without spaces, or a symbol. Case, spacing and sentence punctuation do not count.
TOKEN = re.compile(r"""[^\W\u3040-\u30ff\u4e00-\u9fff]+|[^\s.,;:!?'"‘’“”…。，！？]""")


class PromptIndex:
    """An inverted index of test cases. Prompts that only share a template with a case do not match it."""

    def __init__(self, cases: Iterable[Record]) -> None:
        self._positions: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for position, case in enumerate(cases):
            self._positions[_tokenize_prompts(case)[-1]].append(position)
        self._prompts = list(self._positions)
        postings: dict[int, list[int]] = defaultdict(list)
        for prompt_id, tokens in enumerate(self._prompts):
            for feature in _extract_features(tokens):
                postings[feature].append(prompt_id)
        self._postings = {feature: ids for feature, ids in postings.items() if len(ids) <= MAX_CASES_PER_FEATURE}
        self._distinctive_counts = Counter(prompt_id for ids in self._postings.values() for prompt_id in ids)

    def find_matches(self, record: Record) -> set[int]:
        """Return the positions of the cases whose prompt `record` repeats."""
        positions: set[int] = set()
        for tokens in _tokenize_prompts(record) if self._prompts else []:
            positions.update(self._positions.get(tokens, ()))
            for prompt in self._find_similar_prompts(tokens):
                positions.update(self._positions[prompt])
        return positions

    def _find_similar_prompts(self, tokens: tuple[str, ...]) -> list[tuple[str, ...]]:
        features = _extract_features(tokens)
        shared_counts = Counter(prompt_id for feature in features for prompt_id in self._postings.get(feature, ()))
        candidates = [
            self._prompts[prompt_id]
            for prompt_id, count in shared_counts.items()
            if count >= MIN_DISTINCTIVE_SHARE * self._distinctive_counts[prompt_id]
        ]
        return [
            prompt for prompt in candidates if _compute_jaccard(features, _extract_features(prompt)) >= MIN_SIMILARITY
        ]


def _tokenize_prompts(record: Record) -> list[tuple[str, ...]]:
    """Return the tokens of the user's turns up to each of them, since training learns every exchange of a record."""
    turns = [split_passages(turn["content"])[1] for turn in record.context if turn["role"] == "user"]
    prompts: list[tuple[str, ...]] = []
    tokens: tuple[str, ...] = ()
    for turn in turns or [record.prompt]:
        tokens += tuple(TOKEN.findall(turn.casefold()))
        prompts.append(tokens)
    return prompts


def _extract_features(tokens: tuple[str, ...]) -> set[int]:
    return {*map(hash, tokens), *map(hash, pairwise(tokens))}


def _compute_jaccard(first: set[int], second: set[int]) -> float:
    shared_count = len(first & second)
    return shared_count / (len(first) + len(second) - shared_count)
