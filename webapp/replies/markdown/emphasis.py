"""Emphasis in Chinese, Japanese and Korean text.

CommonMark lets `**` beside punctuation open or close only with a space on its other side, and these scripts have no
spaces. Beside one of their characters, a run of asterisks opens unless a space follows and closes unless one precedes.
"""

import regex
from markdown_it.rules_inline import StateInline, emphasis

CJK = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\u3001-\u303f\u30fb\u30fc\uff01-\uffee]")


def parse_emphasis(state: StateInline, silent: bool) -> bool:
    start, delimiter_count = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    before = state.src[start - 1] if start else " "
    after = state.src[state.pos] if state.pos < state.posMax else " "
    if state.src[start] == "*" and CJK.search(before + after):
        for delimiter in state.delimiters[delimiter_count:]:
            delimiter.open, delimiter.close = not after.isspace(), not before.isspace()
    return True
