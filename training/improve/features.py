"""What the reward model sees of an answer.

Most features are sums over the answer's tokens or pairs of tokens. A linear model of them therefore gives every token
of the vocabulary a reward of its own, which `tilt` uses as a dense training signal.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

from training.improve.similarity import Similarity

START = -1  # stands before an answer's first token in a pair of tokens
MAX_WORDS, MAX_PAIRS = 600, 600  # the commonest in the ranked answers
MIN_ANSWERS = 3  # in which a word or pair must occur
COMMON = 1e-3  # the frequency at which a token counts half for an answer's tone (Arora et al., 2017)
SEQUENCE_FEATURES = {
    "length": "length in tokens",
    "words": "length in words",
    "fluency": "wording that the model finds likely",
    "repetition": "repeated words",
    "coverage": "the prompt's own words",
}
CATEGORIES = {  # Unicode's
    "Lu": "capitals", "Nd": "digits", "Zs": "spaces", "Cc": "line breaks", "Po": "punctuation", "Pd": "dashes",
    "Ps": "brackets", "Sm": "mathematical signs", "So": "symbols",
}  # fmt: skip


@dataclass(frozen=True)
class AnswerTokens:
    prompt: np.ndarray  # token ids
    ids: np.ndarray  # of the answer alone, with the end-of-turn token
    logprob: float  # the mean over its tokens, under the model that the run started from

    @property
    def token_pairs(self) -> list[tuple[int, int]]:
        return list(pairwise([START, *self.ids.tolist()]))


class Features:
    """The columns are character counts, words, pairs of tokens, WHOLE_ANSWER and the axes of tone, in that order."""

    def __init__(
        self, answers: Sequence[AnswerTokens], embeddings: Tensor, tokenizer: Any, descriptive: list[int]
    ) -> None:
        self._tokenizer, self._descriptive, similarity = tokenizer, descriptive, Similarity(embeddings)
        control = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        occurrences = Counter(token for answer in answers for token in set(answer.ids.tolist()) - control)
        characters = _count_characters(tokenizer, len(embeddings))
        common = _select_most_common(occurrences, MAX_WORDS)
        words = similarity.to_words(common)
        is_text = np.ones(len(embeddings), np.float32)
        is_text[list(control)] = 0
        self.of_token = sparse.csr_array(sparse.hstack([characters, words]).multiply(is_text[:, None]))
        pairs = _select_most_common(Counter(pair for answer in answers for pair in set(answer.token_pairs)), MAX_PAIRS)
        self.pair_columns = {pair: self.of_token.shape[1] + i for i, pair in enumerate(pairs)}
        texts = [tokenizer.decode([token]) for token in common]
        texts += [tokenizer.decode([t for t in pair if t != START], skip_special_tokens=True) for pair in pairs]
        openings = [""] * len(common) + [
            "opening with " if first == START else "ending with " * (second in control) for first, second in pairs
        ]
        quoted = [f"{opening}{text.strip(' ')!r}" for opening, text in zip(openings, texts, strict=True)]
        self.names = ["long words", "word breaks", *CATEGORIES.values(), *quoted, *SEQUENCE_FEATURES.values()]
        self.summed = self.of_token.shape[1] + len(pairs)
        self.is_sparse = np.zeros(self.summed + len(SEQUENCE_FEATURES), bool)
        self.is_sparse[characters.shape[1] : self.summed] = True

        tokens = np.concatenate([answer.ids for answer in answers])
        rarity = COMMON / (COMMON + np.bincount(tokens, minlength=len(embeddings)) / len(tokens))
        self.tones = similarity.compute_tone_axes(descriptive) * (is_text * rarity).astype(np.float32)[:, None]
        self.tones -= self.tones[tokens].mean(0)

        self.mean_length = float(np.mean([len(answer.ids) for answer in answers]))
        self.rates = np.mean([self._count_features(answer) for answer in answers], axis=0) / self.mean_length
        # A prompt's own words are those that few other prompts and answers have.
        used = [set(answer.prompt.tolist()) | set(answer.ids.tolist()) for answer in answers]
        seen = np.bincount([token for tokens in used for token in tokens], minlength=len(embeddings))
        self._is_rare = seen < 0.15 * len(used)

    def __call__(self, answers: Sequence[AnswerTokens]) -> np.ndarray:
        """(answers, columns)."""
        return np.array([self._compute_row(answer) for answer in answers], np.float32)

    def compute_coverage(self, answer: AnswerTokens) -> float:
        """The share of the prompt's own words that the answer takes up: a cheap sign that it is on topic."""
        prompt_words = np.unique(answer.prompt[self._is_rare[answer.prompt]])
        return float(np.isin(prompt_words, answer.ids).mean()) if len(prompt_words) else 0.0

    def describe_tone(self, weights: np.ndarray) -> str:
        favoured = np.array(self._descriptive)[np.argsort(-self.tones[self._descriptive] @ weights)[:3]]
        return f"a tone like {', '.join(repr(self._tokenizer.decode([token]).strip()) for token in favoured)}"

    def _compute_row(self, answer: AnswerTokens) -> list[float]:
        length = len(answer.ids)
        surplus = (self._count_features(answer) - length * self.rates) / np.sqrt(length)  # varies alike at every length
        repetition = 1 - len(np.unique(answer.ids)) / length
        words = len(self._tokenizer.decode(answer.ids, skip_special_tokens=True).split())
        tone = self.tones[np.unique(answer.ids)].sum(0) / np.sqrt(length)
        return [
            *surplus,
            np.log(length),
            np.log1p(words),
            answer.logprob,
            repetition,
            self.compute_coverage(answer),
            *tone,
        ]

    def _count_features(self, answer: AnswerTokens) -> np.ndarray:
        columns = [self.pair_columns[pair] for pair in answer.token_pairs if pair in self.pair_columns]
        counts = np.bincount(np.array(columns, int), minlength=self.summed).astype(np.float32)
        counts[: self.of_token.shape[1]] = self.of_token[answer.ids].sum(0)
        return counts


def _select_most_common(occurrences: Counter, max_count: int) -> list:
    ordered = sorted(occurrences, key=lambda item: (-occurrences[item], item))
    return [item for item in ordered[:max_count] if occurrences[item] >= MIN_ANSWERS]


def _count_characters(tokenizer: Any, vocabulary: int) -> sparse.csr_array:
    """For each token: its printed characters, whether it starts a word, and its characters of each category."""
    counts = np.zeros((vocabulary, 2 + len(CATEGORIES)), np.float32)
    for token, text in enumerate(tokenizer.batch_decode([[i] for i in range(min(vocabulary, len(tokenizer)))])):
        categories = [unicodedata.category(character) for character in text]
        counts[token] = len(text.strip()), text[:1].isspace(), *map(categories.count, CATEGORIES)
    counts[:, 0], counts[:, 2:] = counts[:, 0].clip(max=14), counts[:, 2:].clip(max=2)  # Rules of dashes are no words.
    return sparse.csr_array(counts)
