"""Spelling correction in context by a noisy channel (Kernighan, Church and Gale 1990).

A word is replaced where P(text with the other word) * P(slip) is greater than P(text as typed).
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from inference.errors import Unsupported
from inference.ngram import prose
from inference.ngram.estimation import train
from inference.ngram.lexicon import CONFUSION, WORD, Lexicon, normalize_word
from inference.ngram.model import LN10, Model
from inference.ngram.queries import Correction
from inference.ngram.tokenizing import END, START, UNKNOWN, tokenize

MAX_CANDIDATES = 16
NAME_COST = 5.0  # a capital, above all inside a sentence, more often marks a name than a slip
REAL_WORD_COST = 1.5  # makes up for a model's being too sure of the n-grams that it happens to have seen
NEW_WORD_LOGPROB = math.log(0.02)  # that a correctly spelt word is not in the vocabulary
_DIVIDER = "\ue000"


@dataclass
class TypoCandidate:
    """A word that may be a slip, with the text around it."""

    word: re.Match[str]
    known: bool
    before: str
    after: str
    choices: list[tuple[str, float]]  # the typed word first, then others with the cost of the slip


def find_typo_candidates(text: str, lexicon: Lexicon, words_before: int, words_after: int) -> list[TypoCandidate]:
    words, candidates = list(WORD.finditer(text)), []
    for i, word in enumerate(words):
        typed, is_known = word[0], normalize_word(word[0]) in lexicon
        if typed.isupper() and len(typed) < 5:  # initials, acronyms and Roman numerals
            continue
        before = text[words[i - words_before].start() if i > words_before else 0 : word.start()]
        after = text[word.end() : words[i + words_after].end() if i + words_after < len(words) else None]
        extra = 0 if typed.islower() else NAME_COST / 2 if _is_sentence_start(before) else NAME_COST
        others = [
            (_match_case(typed, other), cost + extra + REAL_WORD_COST * (is_known and cost > CONFUSION))
            for other, cost in lexicon.find_candidates(normalize_word(typed))[:MAX_CANDIDATES]
        ]
        if others or not is_known:
            candidates.append(TypoCandidate(word, is_known, before, after, [(typed, 0), *others]))
    return candidates


def _is_sentence_start(before: str) -> bool:
    chunks = before.split()
    after_break = not chunks or not before[-1].isspace() or before.endswith("\n\n")  # such as a quotation mark
    return after_break or prose.classify_ending(prose.split_tokens(chunks[-1])) != prose.NEVER


def _match_case(typed: str, word: str) -> str:
    word = word.replace("'", "’") if "’" in typed else word
    return word.upper() if typed.isupper() else word.capitalize() if typed[0].isupper() else word


def select_corrections(candidates: list[TypoCandidate], scores: Iterable[float]) -> list[Correction]:
    """`scores` holds the text's log-probability with each choice of each suspect, up to a constant for each suspect."""
    logprobs, proposals = iter(scores), []
    for candidate in candidates:
        totals = np.array([next(logprobs) - cost for _, cost in candidate.choices])
        if totals.argmax():
            shares = np.exp(totals - totals.max())
            shares /= shares.sum()
            best = [i for i in np.argsort(-shares)[:3].tolist() if i and shares[i] >= 0.01] or [int(shares.argmax())]
            suggestions = [(candidate.choices[i][0], float(shares[i])) for i in best]
            correction = Correction(*candidate.word.span(), candidate.word[0], candidate.known, suggestions)
            proposals.append((totals.max() - totals[0], correction))
    # One wrong word makes its neighbour look wrong as well, so the real word with the weaker case stays.
    accepted: list[Correction] = []
    corrected_offsets: set[int] = set()
    for _, correction in sorted(proposals, key=lambda pair: -pair[0]):
        if not (correction.known and corrected_offsets & {correction.start - 1, correction.stop + 1}):
            accepted.append(correction)
            corrected_offsets |= {correction.start, correction.stop}
    return sorted(accepted, key=lambda correction: correction.start)


class SpellingCorrector:
    """Corrects with an n-gram model of words, whose vocabulary is the dictionary."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.lexicon = Lexicon(model.words[END + 1 :])
        if model.options.tokenizer == "characters" or not self.lexicon.words:
            raise Unsupported("This model has no words to suggest. Choose a model of words.")
        if model.options.smoothing == "mle":
            raise Unsupported("An unsmoothed model finds almost every sentence impossible. Choose a smoothed one.")
        self.letters = train("\n".join(self.lexicon.words), order=5, tokenizer="characters")
        self._any_case = {normalize_word(word): i for i, word in reversed(list(enumerate(model.words)))}

    def correct(self, text: str) -> list[Correction]:
        reach = max(self.model.order - 1, 1)
        candidates = [
            candidate for candidate in find_typo_candidates(text, self.lexicon, reach, reach) if candidate.choices[1:]
        ]
        texts = [candidate.before + word + candidate.after for candidate in candidates for word, _ in candidate.choices]
        return select_corrections(candidates, self._score(texts)) if candidates else []

    def _score(self, texts: list[str]) -> list[float]:
        """All at once. An unknown word is as likely as its spelling, by a model of the vocabulary's letters."""
        model = self.model
        joined = "".join(f"{_DIVIDER}\n\n{text.replace(_DIVIDER, ' ')}\n\n" for text in texts)
        tokens = tokenize(joined, model.options.tokenizer)
        numbers = np.array(
            [model.numbers.get(word, self._any_case.get(normalize_word(word), UNKNOWN)) for word in tokens.words]
        )
        unknown = np.flatnonzero(numbers == UNKNOWN)
        extra = np.zeros(len(numbers))
        spelling_logprobs = self._score_spellings([normalize_word(tokens.words[i]) for i in unknown])
        extra[unknown] = (
            NEW_WORD_LOGPROB + spelling_logprobs - max(float(model.tables[0].logprobs[UNKNOWN]), -100) * LN10
        )
        logprobs = np.maximum(model.score(numbers[tokens.ids])[0], -100) * LN10 + extra[tokens.ids]
        return np.add.reduceat(logprobs, np.flatnonzero(tokens.ids == tokens.words.index(_DIVIDER)) - 1).tolist()

    def _score_spellings(self, words: list[str]) -> np.ndarray:
        tokens = tokenize("\n".join(words), "characters")
        logprobs = self.letters.score(self.letters.encode(tokens.words)[tokens.ids])[0]
        starts = np.flatnonzero(tokens.ids == START)
        logprobs[starts] = 0
        return np.add.reduceat(logprobs, starts) * LN10
