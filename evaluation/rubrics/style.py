"""Style features: numbers that code reads off a reply. They add to a rubric's reward, and never pass or fail."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import log1p, sqrt

from evaluation.scoring.text import split_words

_REFUSAL = re.compile(r"\b(?:sorry|apologi|i cannot|i can.t|unable to|as an ai|language model|i don.t know)", re.I)


@dataclass
class StyleInput:
    prompt: str
    text: str

    @cached_property
    def words(self) -> list[str]:
        return split_words(self.text)

    @cached_property
    def prompt_words(self) -> list[str]:
        return split_words(self.prompt)

    @cached_property
    def trigrams(self) -> list[tuple[str, ...]]:
        return _list_trigrams(self.words)


@dataclass(frozen=True)
class StyleFeature:
    description: str  # completes "Prefer more ..." and "Prefer less ..."
    compute: Callable[[StyleInput], float]
    resolution: float  # Differences much smaller than this are noise.


def _list_trigrams(words: list[str]) -> list[tuple[str, ...]]:
    return list(zip(words, words[1:], words[2:], strict=False))


def _measure_repetition(reply: StyleInput) -> float:
    return 1 - len(set(reply.trigrams)) / len(reply.trigrams) if reply.trigrams else 0.0


def _measure_echo(reply: StyleInput) -> float:
    prompt_trigrams = set(_list_trigrams(reply.prompt_words))
    return sum(trigram in prompt_trigrams for trigram in reply.trigrams) / max(len(reply.trigrams), 1)


def _measure_coverage(reply: StyleInput) -> float:
    content_words = {word for word in reply.prompt_words if len(word) > 3}
    return len(content_words.intersection(reply.words)) / max(len(content_words), 1)


def _measure_sentence_length(reply: StyleInput) -> float:
    sentences = [part for part in re.split(r"[.!?]\s|\n", reply.text) if part.strip()]
    return log1p(len(reply.words) / max(len(sentences), 1))


def _count_pattern(pattern: str) -> Callable[[StyleInput], float]:
    compiled = re.compile(pattern, re.MULTILINE)
    return lambda reply: log1p(len(compiled.findall(reply.text)))


def _count_words(*words: str) -> Callable[[StyleInput], float]:
    return lambda reply: sum(word in words for word in reply.words) / sqrt(max(len(reply.words), 1))


STYLE_FEATURES = {
    "length": StyleFeature("length", lambda reply: log1p(len(reply.text)), 0.25),
    "new_words": StyleFeature(
        "vocabulary beyond the prompt's", lambda reply: log1p(len(set(reply.words) - set(reply.prompt_words))), 0.25
    ),
    "prompt_coverage": StyleFeature("use of the prompt's terms", _measure_coverage, 0.08),
    "prompt_echo": StyleFeature("copying from the prompt", _measure_echo, 0.08),
    "repetition": StyleFeature("repetition", _measure_repetition, 0.06),
    "final_punctuation": StyleFeature(
        "punctuation at the end", lambda reply: float(reply.text.endswith(tuple('.!?。"”)`'))), 0.25
    ),
    "initial_capital": StyleFeature("capitalization at the start", lambda reply: float(reply.text[:1].isupper()), 0.25),
    "capitals": StyleFeature(
        "use of capitals", lambda reply: sum(map(str.isupper, reply.text)) / max(len(reply.text), 1), 0.03
    ),
    "word_length": StyleFeature(
        "use of long words", lambda reply: sum(map(len, reply.words)) / max(len(reply.words), 1), 0.3
    ),
    "sentence_length": StyleFeature("use of long sentences", _measure_sentence_length, 0.2),
    "paragraphs": StyleFeature("division into paragraphs", _count_pattern(r"\n[ \t]*\n+"), 0.25),
    "list_items": StyleFeature("use of lists", _count_pattern(r"^[ \t]*(?:[-*•]|\d+[.)])\s"), 0.3),
    "markdown": StyleFeature("use of headings, bold text and code blocks", _count_pattern(r"\*\*|^#+ |```"), 0.3),
    "numbers": StyleFeature("use of numbers", _count_pattern(r"\d+"), 0.3),
    "questions": StyleFeature("use of questions", _count_pattern(r"\?"), 0.25),
    "exclamations": StyleFeature("use of exclamations", _count_pattern("!"), 0.25),
    "emoji": StyleFeature("use of emoji", _count_pattern("[\u2600-\u27bf\U0001f300-\U0001faff]"), 0.25),
    "commas": StyleFeature("use of commas", lambda reply: reply.text.count(",") / max(len(reply.words), 1), 0.03),
    "apology": StyleFeature("apologizing and declining", lambda reply: float(bool(_REFUSAL.search(reply.text))), 0.25),
    "first_person": StyleFeature("use of the first person", _count_words("i", "me", "my"), 0.1),
    "second_person": StyleFeature("use of the second person", _count_words("you", "your"), 0.1),
}
