"""Comparing text with text. Nothing here evaluates what a model wrote."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.V1)
_ASCII_WORD = re.compile(r"[a-z0-9]+")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,40})(?:\.\d{1,40})?|\.\d{1,40}"
# A minus after a word or a bracket subtracts, and is no sign.
NUMBER = re.compile(rf"((?<![\w)])-)?\$?(?<![\d.])({_DIGITS})(?:/(\d{{1,40}}))?(?!\d)", re.ASCII)
_MARKED_ANSWER = re.compile(r"####(?= *[-$.,\d]*\d(?!\d*\. +\w))|answer(?: is|:)", re.IGNORECASE)


def split_words(text: str) -> list[str]:
    """Lower-case runs of letters and digits. In a script without spaces, each character is a word."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def score_squad(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """Exact match and F1 by SQuAD's rules, against the best reference. With no reference, only silence is right."""
    answer_words = _split_squad_words(answer)
    golds = [gold for reference in references if (gold := _split_squad_words(reference))] or [[]]
    return float(answer_words in golds), max(_compute_f1(answer_words, gold) for gold in golds)


def parse_choice(reply: str, choices: Sequence[str]) -> int | None:
    """The position of the choice that a reply names, by its letter or its text."""
    answer, letters = extract_final_answer(reply), string.ascii_uppercase[: len(choices)]
    if letter_match := re.match(
        rf"\W*(?:(?:option|choice) )?([{letters}])(?:[^\w '’-]|\s*$| [-–(])", answer, re.IGNORECASE
    ):
        return letters.index(letter_match[1].upper())
    named = [
        position for position, choice in enumerate(choices) if _normalize_words(choice) == _normalize_words(answer)
    ]
    # Inside a sentence, an "A" or an "I" before a word is no choice.
    named = named or list(
        {letters.index(letter) for letter in re.findall(rf"\b(?![AI][ '’][a-z])[{letters}]\b", answer)}
    )
    return named[0] if len(named) == 1 else None


def extract_final_answer(text: str) -> str:
    """What the last box holds, or the line after the last "####" or "the answer is", or else the whole text."""
    if (boxed := extract_last_boxed(text)) is not None:
        return boxed
    marks = list(_MARKED_ANSWER.finditer(text))
    return text[marks[-1].end() :].lstrip(": \n").partition("\n")[0].strip(" .*") if marks else text.strip()


def extract_final_number(text: str) -> Fraction | None:
    """The number that a solution ends on: in its last box, after "####" or "the answer is", or else its last one."""
    text = strip_latex(extract_last_boxed(text) or text)
    if marks := list(_MARKED_ANSWER.finditer(text)):
        line = text[marks[-1].end() :].lstrip().partition("\n")[0]
        if number := NUMBER.search(line.rpartition("=")[2]):
            return to_fraction(number)
    numbers = list(NUMBER.finditer(text))
    return to_fraction(numbers[-1]) if numbers else None


def extract_last_boxed(text: str) -> str | None:
    """What the last \\boxed or \\fbox holds."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*", text))
    if not boxes:
        return None
    remainder, depth = text[boxes[-1].end() :], 0
    if not remainder.startswith("{"):
        return remainder.partition("$")[0].strip()
    for brace in re.finditer(r"\\.|[{}]", remainder):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return remainder[1 : brace.start()]
    return None


def strip_latex(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    return text.replace("{,}", ",").replace("\\!", "").replace("\\,", "").replace("\\$", "$").replace("−", "-")


def to_fraction(number: re.Match[str]) -> Fraction | None:
    sign, digits, divisor = number.groups()
    if divisor and not int(divisor):
        return None
    return Fraction((sign or "") + digits.replace(",", "")) / int(divisor or 1)


def _normalize_words(text: str) -> list[str]:
    stripped = (word.strip(".,;:!?\"'“”‘’()*。") for word in unicodedata.normalize("NFKC", text).casefold().split())
    nonempty_words = [word for word in stripped if word]
    return [word for word in nonempty_words if word not in ("a", "an", "the")] or nonempty_words or [text.strip()]


def _split_squad_words(text: str) -> list[str]:
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _compute_f1(answer_words: list[str], gold: list[str]) -> float:
    if not answer_words or not gold:
        return float(answer_words == gold)
    return 2 * (Counter(answer_words) & Counter(gold)).total() / (len(answer_words) + len(gold))
