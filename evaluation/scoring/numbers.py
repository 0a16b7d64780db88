"""The number that a reply states, in digits or in English words. Nothing here evaluates what a model wrote."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from evaluation.scoring.statements import ALTERNATIVES, is_denied, split_clauses
from evaluation.scoring.text import NUMBER, strip_latex, to_fraction

MAX_SEARCHED_LENGTH = 4000  # characters at the end of a reply
MAX_NUMBER_LENGTH = 120
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {word: value for value, word in enumerate(_UNITS.split())}
_SMALL |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_DENOMINATORS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "tenth": 10}
_SMALL_WORD, _SCALE_WORD = "|".join(_SMALL), "|".join(_SCALES)
_NUMBER_WORDS = re.compile(
    rf"\b(?:minus |negative )?(?:{_SMALL_WORD}|a(?= (?:{_SCALE_WORD}|half)\b))\b"
    rf"(?:[ -](?:{_SCALE_WORD})\b(?: and(?= (?:{_SMALL_WORD})\b))?|[ -](?:{_SMALL_WORD})\b){{0,20}}"
    rf"(?:[ -](?:{'|'.join(_DENOMINATORS)})s?\b)?",
    re.IGNORECASE,
)
_PRONOUN_ONE = re.compile(r"\b(?:no|this|that|which|the|any|every|each) one\b(?![ -](?:hun|tho|mil))|\bone of\b", re.I)
_SUFFIX = re.compile(rf" ?(?:(%|percent\b)|({_SCALE_WORD})\b)|e([-+]?\d\d?)\b", re.IGNORECASE)
_CANDIDATE_GAP = re.compile(
    rf"\W*(?:\w+\W+)?(?:{'|'.join(ALTERNATIVES)})\W+(?:\w+\W+)?|\s*(?:[,;]|,? and|to)?\s+", re.IGNORECASE
)
_LATEX_UNIT = re.compile(r"\\(?:text|mathrm|textbf|mbox)\{([^{}]*)\}|\^\{?\\circ\}?|\\(?=%)")
_SHORT_FRACTION = re.compile(r"\\[dt]?frac *(\d) *(\d)")
_FORMULA_SIGN = re.compile(r"[\\^√π]|\d *[+*×] *\d|\d(?!e[-+]?\d)[a-z](?![a-z])")


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    is_percent: bool
    start: int
    end: int

    def matches(self, other: "Quantity") -> bool:
        """Compare by value. 50% equals both 50 and 0.5."""
        return self.value == other.value or self._ratio == other._ratio

    @property
    def _ratio(self) -> Fraction:
        return self.value / 100 if self.is_percent else self.value


@lru_cache(maxsize=1024)
def parse_quantity(text: str) -> Quantity | None:
    """Return the number that is all of `text`, such as "$1,200", "50%" or "forty-two"."""
    if len(text) > MAX_NUMBER_LENGTH:
        return None
    text = _normalize(text).strip(" .*$€£")
    quantities = _find_digits(text) or _find_words(text)
    if len(quantities) == 1 and (quantities[0].start, quantities[0].end) == (0, len(text)):
        return quantities[0]
    return None


def is_formula(text: str) -> bool:
    """Return whether `text` has mathematical notation beyond a number with its unit."""
    return bool(_FORMULA_SIGN.search(_normalize(text).rpartition("=")[2].replace("**", "")))


def find_stated_quantity(text: str, question: str, *, is_marked: bool) -> Quantity | None:
    """Return the number that `text` gives as its answer, or None if it gives none or lists candidates.

    That is the first number of a marked final answer, and otherwise the last. A number that is denied does not count,
    and one that only repeats `question` counts last.
    """
    text = _normalize(text[-MAX_SEARCHED_LENGTH:])
    for find in (_find_digits, _find_words):
        clauses = split_clauses(text)
        if counted := _find_counted_quantity(clauses, find, question):
            return counted
        for clause in reversed(clauses):
            clause = clause.rpartition("=")[2]
            quantities = find(clause)
            asserted = [quantity for quantity in quantities if not is_denied(clause, quantity.start, quantity.end)]
            if not asserted or clause.rstrip().endswith("?"):
                continue
            if len(asserted) > 1 and not is_marked:
                operands = {quantity.value for quantity in find(question)}
                asserted = [quantity for quantity in asserted if quantity.value not in operands] or asserted
            stated = asserted[0 if is_marked else -1]
            return None if _is_candidate(stated, quantities, clause) else stated
    return None


def _find_counted_quantity(clauses: list[str], find: Callable[[str], list[Quantity]], question: str) -> Quantity | None:
    """Return the 8 of "It has 8 legs and 2 fangs", if a short reply counts what `question` asks for just once."""
    noun = re.search(r"how many (\w+)", question, re.IGNORECASE)
    if not noun or len(clauses) > 2 or any("=" in clause for clause in clauses):
        return None
    counts = [
        (quantity, clause)
        for clause in clauses
        for quantity in find(clause)
        if clause.startswith(f" {noun[1]}", quantity.end)
    ]
    if len(counts) != 1:
        return None
    quantity, clause = counts[0]
    if is_denied(clause, quantity.start, quantity.end) or _is_candidate(quantity, find(clause), clause):
        return None
    return None if any(quantity.matches(operand) for operand in find(question)) else quantity


def _normalize(text: str) -> str:
    if "\\" in text:
        text = _LATEX_UNIT.sub(lambda match: match[1] or "", _SHORT_FRACTION.sub(r"\1/\2", text))
    return strip_latex(text)


def _is_candidate(quantity: Quantity, quantities: list[Quantity], clause: str) -> bool:
    """Return whether `quantity` is listed beside a different number, as in "17 or 18"."""
    index = quantities.index(quantity)
    for neighbour in quantities[max(index - 1, 0) : index + 2]:
        gap = clause[min(neighbour.end, quantity.end) : max(neighbour.start, quantity.start)]
        if not neighbour.matches(quantity) and len(gap) < 40 and _CANDIDATE_GAP.fullmatch(gap):
            return True
    return False


def _find_digits(text: str) -> list[Quantity]:
    quantities: list[Quantity] = []
    for match in NUMBER.finditer(text):
        value, is_exponent = to_fraction(match), bool(quantities) and match.start() < quantities[-1].end
        if value is not None and not is_exponent:
            quantities.append(_build_quantity(text, match, value))
    return quantities


def _find_words(text: str) -> list[Quantity]:
    text = _PRONOUN_ONE.sub(lambda match: " " * len(match[0]), text)
    return [_build_quantity(text, match, _sum_words(match[0])) for match in _NUMBER_WORDS.finditer(text)]


def _build_quantity(text: str, match: re.Match[str], value: Fraction) -> Quantity:
    suffix = _SUFFIX.match(text, match.end())
    if not suffix:
        return Quantity(value, False, *match.span())
    scale = _SCALES.get((suffix[2] or "").casefold(), 1)
    return Quantity(value * scale * Fraction(10) ** int(suffix[3] or 0), bool(suffix[1]), match.start(), suffix.end())


def _sum_words(phrase: str) -> Fraction:
    total, group, sign, denominator = 0, 0, 1, 1
    for word in re.split("[ -]", phrase.casefold()):
        if word in ("minus", "negative"):
            sign = -1
        elif word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        elif word.removesuffix("s") in _DENOMINATORS:
            denominator = _DENOMINATORS[word.removesuffix("s")]
        else:
            group += 1 if word == "a" else _SMALL.get(word, 0)
    return Fraction(sign * (total + group), denominator)
