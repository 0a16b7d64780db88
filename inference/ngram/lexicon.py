"""Which known words a typed word could be a slip for, and how unlikely each slip is."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from string import ascii_lowercase

import numpy as np

WORD = re.compile(r"(?<![\w@/\\])(?<!\w\.)[^\W\d_]+(?:['’][^\W\d_]+)*(?![\w@/\\]|\.\w)")
MAX_LENGTH = 30

# Costs are -ln P(typed | meant), roughly.
ANY_EDIT = 9.5
LIKELY_EDIT = 7.5  # a letter left out, a neighbouring key, or two letters swapped
SOUND_EDIT = 6.0  # one vowel for another, a doubled letter, or an apostrophe
CONFUSION = 4.5  # words that people mix up, and long ones that sound alike
ENDING = 1.5  # endings that sound the same, such as -ant and -ent, which even good spellers get wrong
PLURAL = 11.0  # a final s is more often grammar that the model cannot see than a slip

_ENDINGS = re.compile(r"(?<=\w{4})(?:[ae](?=(?:nts?|nces?|ncy|ntly|ry)$)|[ai](?=bl[ey]$))")
_VOWELS = set("aeiouy")
_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_KEYS = {key: (row, column + row / 2) for row, keys in enumerate(_ROWS) for column, key in enumerate(keys)}
_CONFUSION_SETS = """
    accept/except advice/advise affect/effect allowed/aloud bare/bear brake/break breath/breathe buy/by/bye
    choose/chose cite/sight/site coarse/course desert/dessert fair/fare forth/fourth hear/here heard/herd hole/whole
    hour/our its/it's knew/new knight/night know/no lead/led loose/lose mail/male meat/meet passed/past peace/piece
    plain/plane principal/principle quiet/quite rain/reign/rein right/write road/rode scene/seen sea/see son/sun
    steal/steel tail/tale than/then their/there/they're threw/through to/too/two waist/waste wait/weight
    weak/week wear/where/were weather/whether which/witch who's/whose wood/would you're/your
"""
CONFUSED = {word: set(group.split("/")) - {word} for group in _CONFUSION_SETS.split() for word in group.split("/")}


def normalize_word(word: str) -> str:
    return word.lower().replace("’", "'")


class Lexicon:
    """Finds near words by what they have in common once a letter is deleted, or by how they sound."""

    def __init__(self, tokens: Iterable[str]) -> None:
        """`tokens` is a model's vocabulary, frequent ones first."""
        words = (normalize_word(word) for token in tokens for word in WORD.findall(token) if len(word) <= MAX_LENGTH)
        self.words = list(dict.fromkeys(words))
        self.ranks = {word: rank for rank, word in enumerate(self.words)}
        hashes = [
            [hash(key) for key in (word, _compute_phonetic_key(word), *_list_deletions(word))] for word in self.words
        ]
        owners = np.repeat(np.arange(len(hashes), dtype=np.int32), [len(keys) for keys in hashes])
        flat = np.array([key for keys in hashes for key in keys], np.int64)
        order = np.argsort(flat)
        self._hashes, self._owners = flat[order], owners[order]
        self.find_candidates = lru_cache(maxsize=4096)(self._find_candidates)

    def __contains__(self, word: str) -> bool:
        return word in self.ranks

    def _find_candidates(self, typed: str) -> list[tuple[str, float]]:
        """Known words, each with the cost of the slip, the most promising first. Non-words may be two edits away."""
        if len(typed) > MAX_LENGTH:
            return []
        keys = {typed, _compute_phonetic_key(typed), *_list_deletions(typed)}
        far = typed not in self and len(typed) > 4
        if far:
            keys.update(twice for once in _list_deletions(typed) for twice in _list_deletions(once))
        hashes = [hash(key) for key in keys]
        starts, stops = (np.searchsorted(self._hashes, hashes, side).tolist() for side in ("left", "right"))
        candidates = {self.words[i] for a, b in zip(starts, stops, strict=True) for i in self._owners[a:b].tolist()}
        candidates.update(word for word in CONFUSED.get(typed, ()) if word in self)
        costs = ((word, compute_typo_cost(typed, word, far)) for word in candidates - {typed})
        near = [(word, cost) for word, cost in costs if cost <= PLURAL + far * ANY_EDIT]
        return sorted(near, key=lambda pair: (pair[1] + np.log1p(self.ranks[pair[0]]), pair[0]))  # Zipf's law


def generate_single_edits(word: str) -> set[str]:
    """Every string that is one insertion, deletion, substitution or swap away."""
    if len(word) > MAX_LENGTH:
        return set()
    letters, splits = {*ascii_lowercase, "'", *word}, [(word[:i], word[i:]) for i in range(len(word) + 1)]
    written = {head + letter + tail[skip:] for head, tail in splits for letter in letters for skip in (0, 1)}
    swapped = {head + tail[1::-1] + tail[2:] for head, tail in splits}
    return {*written, *swapped, *_list_deletions(word)} - {word, ""}


def _list_deletions(word: str) -> list[str]:
    return [word[:i] + word[i + 1 :] for i in range(len(word))]


def _compute_phonetic_key(word: str) -> str:
    """The same for spellings that differ in doubled letters, look-alike consonants or later vowels."""
    plain = re.sub(r"(.)\1+", r"\1", re.sub(r"c(?=[eiy])|z", "s", word.replace("ph", "f").replace("'", "")))
    return "#" + plain[:3] + re.sub("[aeiouy]+", "a", plain[3:-1]) + plain[3:][-1:]


def compute_typo_cost(typed: str, intended: str, far: bool = True) -> float:
    """Unless `far`, it is infinite for most pairs that are more than one edit apart, which saves working it out."""
    if intended in CONFUSED.get(typed, ()):
        return CONFUSION
    if typed + "s" == intended or intended + "s" == typed:
        return PLURAL
    if len(intended) > 6 and _compute_phonetic_key(typed) == _compute_phonetic_key(intended):
        if _ENDINGS.sub("a", typed) == _ENDINGS.sub("a", intended):
            return ENDING
        return _compute_edit_cost(typed, intended, far=True) - SOUND_EDIT + CONFUSION
    return _compute_edit_cost(typed, intended, far)


def _compute_edit_cost(typed: str, intended: str, far: bool) -> float:
    """The weighted Damerau-Levenshtein distance, worked out only between the first and the last difference."""
    first = _count_common_prefix(typed, intended)
    shared_end = _count_common_prefix(typed[first:][::-1], intended[first:][::-1])
    if not far and max(len(typed), len(intended)) - first - shared_end > 2:
        return np.inf
    best: defaultdict[tuple[int, int], float] = defaultdict(lambda: np.inf, {(first, first): 0.0})
    for i in range(first, len(typed) - shared_end + 1):
        for j in range(first, len(intended) - shared_end + 1):
            steps = []
            if i < len(typed):
                steps.append((1, 0, SOUND_EDIT if _is_silent(typed, i) else ANY_EDIT))
            if j < len(intended):
                steps.append((0, 1, SOUND_EDIT if _is_silent(intended, j) else LIKELY_EDIT))
            if i < len(typed) and j < len(intended):
                steps.append((1, 1, _compute_substitution_cost(typed[i], intended[j], len(intended))))
                if typed[i : i + 2] == intended[j : j + 2][::-1]:
                    steps.append((2, 2, LIKELY_EDIT))
            for di, dj, cost in steps:
                best[i + di, j + dj] = min(best[i + di, j + dj], best[i, j] + cost)
    return best[len(typed) - shared_end, len(intended) - shared_end]


def _count_common_prefix(a: str, b: str) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _is_silent(word: str, i: int) -> bool:
    return word[i] in ("'", word[i - 1 : i], word[i + 1 : i + 2])


def _compute_substitution_cost(typed: str, intended: str, length: int) -> float:
    if typed == intended:
        return 0
    if {typed, intended} <= _VOWELS or {typed, intended} <= set("csz"):
        return SOUND_EDIT if length > 5 else LIKELY_EDIT  # a short word has no unstressed syllable to get wrong
    if (
        typed in _KEYS
        and intended in _KEYS
        and all(abs(a - b) <= 1 for a, b in zip(_KEYS[typed], _KEYS[intended], strict=True))
    ):
        return LIKELY_EDIT
    return ANY_EDIT
