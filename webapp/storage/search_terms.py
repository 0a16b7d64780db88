"""The text normalization that every search uses, so that a query matches whatever its case and accents."""

import re
import unicodedata
from functools import cache
from typing import Any

from django.db.models import Func, TextField

_ACCENTS = re.compile("[\u0300-\u036f]")
# Latin letters that Unicode does not decompose into a base letter and an accent.
_BASE_LETTERS = {"ł": "l", "ø": "o", "đ": "d", "ħ": "h", "ı": "i", "æ": "ae", "œ": "oe"}
# Scripts that put no space between words, and Korean, which attaches particles to them.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_TERM = rf"(?V1)({_UNSPACED}+)|[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]+"
_ASCII_TERM = re.compile("[a-z0-9]+")


@cache
def _compile_script_pattern(pattern: str) -> Any:
    import regex  # It takes 20 ms to load, which commands that search nothing do without.

    return regex.compile(pattern)


def normalize_text(text: str) -> str:
    """Return `text` case-folded, without accents, and with compatibility characters such as "ﬁ" expanded."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    normalized = unicodedata.normalize("NFC", _ACCENTS.sub("", decomposed))
    for letter, base_letter in _BASE_LETTERS.items():
        normalized = normalized.replace(letter, base_letter)
    return normalized


_UNDECOMPOSED_LETTERS = "".join(_BASE_LETTERS) + "ßς"
_ACCENTED_GREEK_AND_CYRILLIC = "άέήίόύώϊϋΐΰёйїѓќў"
_FOLDED_LETTERS = {
    ord(letter): normalize_text(letter)
    for lower_case in _UNDECOMPOSED_LETTERS + _ACCENTED_GREEK_AND_CYRILLIC
    for letter in (lower_case, lower_case.upper())
    if len(letter) == 1 and not letter.isascii()
}


def has_unspaced_script(text: str) -> bool:
    return bool(_compile_script_pattern(_UNSPACED).search(text))


def build_postgresql_normalization(expression: str) -> str:
    """Return PostgreSQL's SQL for `normalize_text` of the SQL `expression`. It can be part of an index."""
    sql = f"normalize(regexp_replace(lower(normalize({expression}, NFKD)), '{_ACCENTS.pattern}', '', 'g'), NFC)"
    for letter in _UNDECOMPOSED_LETTERS:
        sql = f"replace({sql}, '{letter}', '{normalize_text(letter)}')"
    return sql


def build_sqlite_letter_folding(expression: str) -> str:
    """Return SQLite's SQL for `fold_letters` of the SQL `expression`.

    It calls no function of ours, so that a trigger that uses it works in any client.
    """
    letters = "".join(map(chr, _FOLDED_LETTERS))
    replacements = "".join(replacement.ljust(2) for replacement in _FOLDED_LETTERS.values())
    step = f"replace(text, substr('{letters}', step, 1), trim(substr('{replacements}', 2 * step - 1, 2)))"
    return (
        f"CASE WHEN length({expression}) = length(CAST({expression} AS BLOB)) THEN {expression} ELSE ("
        f"WITH RECURSIVE folded(step, text) AS (SELECT 1, {expression} UNION ALL "
        f"SELECT step + 1, {step} FROM folded WHERE step <= {len(letters)}) "
        f"SELECT text FROM folded WHERE step > {len(letters)}) END"
    )


def fold_letters(text: str) -> str:
    """Normalize the letters that FTS5's unicode61 tokenizer does not: it knows only case and Latin accents."""
    return text.translate(_FOLDED_LETTERS)


class Normalized(Func):
    """`normalize_text` of a column, for a search that scans."""

    function = "normalize_text"  # which our SQLite back end defines
    arity = 1
    output_field = TextField()

    def as_postgresql(self, compiler: Any, connection: Any, **context: Any) -> Any:
        return self.as_sql(compiler, connection, template=build_postgresql_normalization("%(expressions)s"), **context)


def split_terms(text: str) -> list[str]:
    """Return the normalized words of `text`. A run of an unspaced script gives its overlapping character pairs."""
    normalized = normalize_text(text)
    if normalized.isascii():
        return _ASCII_TERM.findall(normalized)
    terms = []
    for match in _compile_script_pattern(_TERM).finditer(normalized):
        if run := match[1]:
            terms += [run[start : start + 2] for start in range(max(len(run) - 1, 1))]
        else:
            terms.append(match[0])
    return terms
