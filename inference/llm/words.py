"""Next-word prediction and spelling correction with an LLM, whose tokens are often only parts of words.

A text is scored as a document, so these probabilities equal those that `Score` gives for the same tokens.
"""

import copy
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from heapq import nlargest

import numpy as np
import regex

from inference.llm.chat_format import ChatFormat, count_common_prefix
from inference.llm.scoring import ScoringInput
from inference.ngram.lexicon import SOUND_EDIT, WORD, Lexicon, compute_typo_cost, generate_single_edits, normalize_word
from inference.ngram.prose import LETTER, UNSPACED
from inference.ngram.queries import Complete, Completions, Correct, Correction, Prediction
from inference.ngram.spelling import TypoCandidate, find_typo_candidates, select_corrections
from inference.protocol import Query
from inference.sampling import find_top_indices, log_probabilities

Read = Callable[[Query, list[ScoringInput]], None]  # runs the query's model on the inputs, and blocks until it is done

PARTIAL = "\N{REPLACEMENT CHARACTER}"  # how a token that holds part of a character decodes
_WORD_CONTINUATION = regex.compile(rf"(?V1){LETTER}|['’](?:{LETTER}|$)|{PARTIAL}")
_WORD_PREFIX = regex.compile(rf"(?V1) ?(?:(?:{LETTER}+['’]?)*+|{UNSPACED}*+){PARTIAL}*|{UNSPACED}+")
_COMPLETE_WORD = regex.compile(rf"(?V1) ?(?:{LETTER}+(?:['’]{LETTER}+)*|(?P<unspaced>{UNSPACED}+))")


class WordQueries:
    """Answers the lab's `Complete` and `Correct` queries for any backend that can supply logits."""

    def __init__(self, chat: ChatFormat, context_length: int, read: Read) -> None:
        self._chat, self._context_length, self._read = chat, context_length, read

    @cached_property
    def _vocabulary(self) -> "TokenVocabulary":
        return TokenVocabulary(self._chat, self._context_length)

    def complete(self, query: Complete) -> Completions:
        return WordSearch(self._vocabulary, partial(self._read, query), query).run()

    def correct(self, query: Correct) -> list[Correction]:
        return TokenCorrector(self._vocabulary, partial(self._read, query)).correct(query.text)


class TokenVocabulary:
    """The text of each token, with the indexes that find tokens by their beginning and words by their spelling."""

    def __init__(self, chat: ChatFormat, context_length: int) -> None:
        self.start_id, self.context_length = chat.start_id, context_length
        self.tokenizer = copy.deepcopy(chat.tokenizer.backend_tokenizer)  # its options are state, so it is not shared
        self.tokenizer.encode_special_tokens = True
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self._anchor = self.encode("a")  # some decoders drop the space before a text's first token
        self._anchor_length = len(self.tokenizer.decode(self._anchor))
        self.texts = [self.decode([token]) for token in range(self.tokenizer.get_vocab_size())]
        self.inside_word = np.flatnonzero([bool(_WORD_CONTINUATION.match(text)) for text in self.texts])
        lowered = sorted((text.lower(), token) for token, text in enumerate(self.texts) if text)
        self._sorted_texts, self._sorted_ids = [text for text, _ in lowered], np.array([i for _, i in lowered])

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        """The text that these tokens add in the middle of a document. Control tokens add none."""
        return self.tokenizer.decode([*self._anchor, *ids])[self._anchor_length :]

    def find_prefix_tokens(self, text: str) -> np.ndarray:
        """The tokens that begin with this lower-case text, or spell a beginning of it, in any case."""
        bounds = [(text, text + "\U0010ffff"), *((text[:n], text[:n] + "\0") for n in range(1, len(text)))]
        find = partial(bisect_left, self._sorted_texts)
        return np.concatenate([self._sorted_ids[find(low) : find(high)] for low, high in bounds])

    @cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(text for text in self.texts if text.startswith(" "))


class WordSearch:
    """Best-first search over token sequences for the likeliest whole words that begin with what was typed.

    It starts at the last token boundary that no word can move (token healing): after "I ", the space belongs to the
    next word's token.
    """

    WORD_END = 0.2  # a sequence is a whole word if the model gives this probability to its ending there
    FLOOR = math.log(1e-4)  # words that are this much less likely than the best one are not offered
    EXTRA_ROUNDS = 4  # each is one batch through the model, beyond one for each token that was typed

    def __init__(
        self, vocabulary: TokenVocabulary, read: Callable[[list[ScoringInput]], None], query: Complete
    ) -> None:
        self.vocabulary, self.read, self.query = vocabulary, read, query
        probe = vocabulary.encode(query.text + "x")
        self.settled = probe[: count_common_prefix(vocabulary.encode(query.text), probe)]
        self.lead = vocabulary.decode(probe[len(self.settled) :])[:-1]  # the text between those tokens and the word
        self.typed = vocabulary.encode(query.text + query.prefix)[len(self.settled) :]
        after_mark = not query.prefix and query.text[-1:].strip()
        self.targets = [(self.lead + start).lower() for start in [query.prefix, *[" "] * bool(after_mark)]]
        self.frontier: list[tuple[float, list[int]]] = [(0.0, [])]
        self.word_logprobs: dict[
            str, float
        ] = {}  # a word, with any space that it needs before it -> its log-probability

    def run(self) -> Completions:
        count, context = self.query.count, [self.vocabulary.start_id, *self.settled]
        for _ in range(len(self.typed) + self.EXTRA_ROUNDS):
            best = sorted(self.word_logprobs.values(), reverse=True)
            threshold = max([best[0] + self.FLOOR, *best[count - 1 : count]]) if best else -math.inf
            nodes = sorted((node for node in self.frontier if node[0] > threshold), reverse=True)
            batch, self.frontier = nodes[: count + 2], nodes[count + 2 :]
            if not batch:
                break
            rows: dict[int, np.ndarray] = {}
            inputs = [(context + path)[-self.vocabulary.context_length :] for _, path in batch]
            self.read([(ids, len(ids) - 1, partial(_store_row, rows, i)) for i, ids in enumerate(inputs)])
            for i, (logprob, path) in enumerate(batch):
                self._expand(logprob, path, rows[i])
        ranked = sorted(self.word_logprobs.items(), key=lambda entry: -entry[1])[:count]
        return Completions(
            [
                Prediction(
                    word.lstrip(), math.exp(logprob), word + " " * (not _COMPLETE_WORD.fullmatch(word)["unspaced"])
                )
                for word, logprob in ranked
                if logprob > ranked[0][1] + self.FLOOR
            ]
        )

    def _expand(self, logprob: float, path: list[int], logprobs: np.ndarray) -> None:
        vocabulary = self.vocabulary
        text = vocabulary.decode(path)
        word, lowered = text[len(self.lead) :], text.lower().rstrip(PARTIAL)
        if word.strip() and any(map(lowered.startswith, self.targets)):
            tokens = vocabulary.inside_word
            if word_match := _COMPLETE_WORD.fullmatch(word):
                ends = word_match["unspaced"] or 1 - np.exp(logprobs[tokens]).sum() >= self.WORD_END
                if ends and vocabulary.encode(self.query.text + word) == self.settled + path:
                    self.word_logprobs[word] = logprob
        else:
            suffixes = [target[len(lowered) :] for target in self.targets if target.startswith(lowered)]
            tokens = np.unique(np.concatenate([vocabulary.find_prefix_tokens(suffix) for suffix in suffixes]))
        children = set(tokens[find_top_indices(logprobs[tokens], 4 * self.query.count + 16)].tolist())
        if path == self.typed[: len(path)]:
            children.update(self.typed[len(path) : len(path) + 1])
        for token in children:
            if self._is_viable(vocabulary.decode([*path, token])):
                self.frontier.append((logprob + float(logprobs[token]), [*path, token]))

    def _is_viable(self, text: str) -> bool:
        lowered = text.lower().rstrip(PARTIAL)
        fits = any(lowered.startswith(target) or target.startswith(lowered) for target in self.targets)
        word = text[len(self.lead) :]
        return fits and bool(_WORD_PREFIX.fullmatch(word)) and (word[:1] != " " or len(self.targets) > 1)


def _store_row(rows: dict[int, np.ndarray], index: int, position: int, logits: np.ndarray) -> None:
    rows[index] = log_probabilities(logits)


@dataclass
class Replacement:
    """Another word in a suspect's place: `ids` stand for the text's tokens from `start` up to `stop`."""

    word: str
    cost: float  # of the slip
    start: int
    stop: int
    ids: list[int]
    following: list[int]  # the text's next tokens, which are scored too
    logprobs: list[float] = field(default_factory=list)  # of `ids` and `following`, as far as they are known

    @property
    def scored(self) -> list[int]:
        return self.ids + self.following

    def record_logits(self, position: int, logits: np.ndarray) -> None:
        self.logprobs.append(float(log_probabilities(logits)[self.scored[len(self.logprobs)]]))


class TokenCorrector:
    """The noisy channel of `inference.ngram.spelling`, with the whole-word tokens as the lexicon.

    One pass over the text gives the probability of every replacement's first token. Only the promising ones are then
    scored with the tokens after them, and they find the text before them in the KV cache. Costs are in nats.
    """

    TOKENS_AFTER = 5
    TRIES = 5  # replacements for one word that are scored in full
    # An LLM has read misspellings, so it gives a slip about the probability of making it. That much of its probability
    # is no evidence that the typed string was meant.
    NON_WORD_DISCOUNT, REAL_WORD_DISCOUNT = 5.0, 2.0
    LATER_TOKEN_COST = 5.0  # a guess at the surprisal of each token of a replacement after its first
    TYPICAL_SURPRISAL = 2.0  # of a token after the right word; only what exceeds this can be won back

    def __init__(self, vocabulary: TokenVocabulary, read: Callable[[list[ScoringInput]], None]) -> None:
        self.vocabulary, self.read = vocabulary, read

    def correct(self, text: str) -> list[Correction]:
        """After one misspelling a model expects more, so the text is read again with the first ones corrected."""
        corrections = self._check(text)
        corrected, stop, origins = "", 0, []  # for each character of `corrected`, its place in `text`
        for correction in corrections:
            word = correction.suggestions[0][0]
            corrected += text[stop : correction.start] + word
            origins += [*range(stop, correction.start), *[-1] * len(word)]
            stop = correction.stop
        origins += range(stop, len(text))
        again = self._check(corrected + text[stop:]) if corrections else []
        corrections += [_move_correction(more, origins[more.start]) for more in again if origins[more.start] >= 0]
        return sorted(corrections, key=lambda correction: correction.start)

    def _check(self, text: str) -> list[Correction]:
        vocabulary = self.vocabulary
        encoding = vocabulary.tokenizer.encode(text, add_special_tokens=False)
        ids, starts = [vocabulary.start_id, *encoding.ids], [-1, *(start for start, _ in encoding.offsets)]
        if len(ids) > vocabulary.context_length // 2:  # A replacement may be longer, and must fit too.
            cut = text.rfind(" ", 0, len(text) // 2) + 1 or len(text) // 2
            halves = [(0, text[:cut]), (cut, text[cut:])] if cut else []
            return [
                _move_correction(correction, at + correction.start)
                for at, half in halves
                for correction in self._check(half)
            ]
        if not (suspects := find_typo_candidates(text, vocabulary.lexicon, words_before=1, words_after=0)):
            return []
        groups = [
            self._list_replacements(suspect, ids, bisect_left(starts, suspect.word.end())) for suspect in suspects
        ]
        typed = self._score_typed_tokens(ids, [other for group in groups for other in group])

        def estimate_gain(other: Replacement) -> float:
            won_back = np.maximum(-typed[other.stop : other.stop + 2] - self.TYPICAL_SURPRISAL, 0).sum()
            replacement_logprob = sum(other.logprobs) - self.LATER_TOKEN_COST * max(len(other.ids) - 1, 0)
            return replacement_logprob - typed[other.start : other.stop].sum() + won_back - other.cost

        groups = [nlargest(self.TRIES, (o for o in group if estimate_gain(o) > 0), estimate_gain) for group in groups]
        if unfinished := [other for group in groups for other in group if len(other.scored) > 1]:
            self.read(
                [(ids[: other.start] + other.scored[:-1], other.start, other.record_logits) for other in unfinished]
            )
        gains = []
        for suspect, group in zip(suspects, groups, strict=True):
            suspect.choices[1:] = [(other.word, other.cost) for other in group]
            gains += [0, *(sum(o.logprobs) - typed[o.start : o.stop + len(o.following)].sum() for o in group)]
        return select_corrections(suspects, gains)

    def _score_typed_tokens(self, ids: list[int], replacements: list[Replacement]) -> np.ndarray:
        """The log-probability of each token of the text. Each replacement is given that of its first token."""
        typed, beginning_at = np.zeros(len(ids)), defaultdict(list)
        for other in replacements:
            beginning_at[other.start].append(other)

        def record_logits(position: int, logits: np.ndarray) -> None:
            logprobs = log_probabilities(logits)
            typed[position + 1] = logprobs[ids[position + 1]]
            for other in beginning_at[position + 1]:
                other.logprobs += logprobs[other.scored[:1]].tolist()

        self.read([(ids[:-1], 0, record_logits)])
        return typed

    def _list_replacements(self, suspect: TypoCandidate, ids: list[int], stop: int) -> list[Replacement]:
        """`stop` is the index of the first token after the suspect."""
        typed, choices = suspect.word[0], dict(suspect.choices[1:])
        suspect.known = (
            normalize_word(typed).partition("'")[0] in self.vocabulary.lexicon
        )  # "people's" is never one token
        if not suspect.known and typed.islower():
            choices = self._find_rare_words(normalize_word(typed)) | choices
        discount = self.REAL_WORD_DISCOUNT if suspect.known else self.NON_WORD_DISCOUNT
        typed_ids, following, replacements = (
            self.vocabulary.encode(suspect.before + typed),
            ids[stop:][: self.TOKENS_AFTER],
            [],
        )
        for word, cost in choices.items():
            other = self.vocabulary.encode(suspect.before + word)
            same = count_common_prefix(typed_ids, other)
            if 0 < (start := stop - len(typed_ids) + same) < len(ids):
                replacements.append(
                    Replacement(word, cost - discount * typed.islower(), start, stop, other[same:], following)
                )
        return replacements

    def _find_rare_words(self, typed: str) -> dict[str, float]:
        """Strings one edit away that may be words too rare for a token of their own: a stem and an ending."""
        edits = sorted(generate_single_edits(typed))
        encodings = self.vocabulary.tokenizer.encode_batch_fast([" " + e for e in edits], add_special_tokens=False)
        return {
            word: max(compute_typo_cost(typed, word), SOUND_EDIT)
            for word, encoding in zip(edits, encodings, strict=True)
            if len(encoding) == 2 and len(self.vocabulary.texts[encoding.ids[0]]) > 3 and WORD.fullmatch(word)
        }


def _move_correction(correction: Correction, start: int) -> Correction:
    return replace(correction, start=start, stop=start + len(correction.typed))
