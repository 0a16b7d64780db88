"""The traits of an answer that sway voters apart from what it says."""

import re
from collections.abc import Sequence

FEATURE_LABELS = ("Length", "Headings", "List items", "Bold text")
_CODE = re.compile(r"^ {0,3}```.*?(?:^ {0,3}```|\Z)", re.MULTILINE | re.DOTALL)
_MARKS = (
    re.compile(r"^ {0,3}#{1,6} ", re.MULTILINE),
    re.compile(r"^[ \t]*(?:[-*+]|\d{1,9}[.)]) ", re.MULTILINE),
    re.compile(r"\*\*[^*\n]+\*\*"),
)


def measure_style(text: str) -> tuple[int, ...]:
    """Length is in characters, since two models count tokens differently. Marks inside code are not Markdown."""
    prose = _CODE.sub("", text) if "```" in text else text
    return (len(text), *(len(mark.findall(prose)) for mark in _MARKS))


def compute_style_difference(a: Sequence[int], b: Sequence[int]) -> tuple[float, ...]:
    """How much more of each trait `a` has, from -1 to 1."""
    return tuple((x - y) / (x + y or 1) for x, y in zip(a, b, strict=True))
