"""Highlighted code, one element a line, so that a growing block is only ever added to."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from html import escape

from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, Text, _TokenType

# Some lexers take quadratic time, so they get a piece at a time. Past the other two sizes, code stays plain.
CHUNK_CHARACTERS = 4_000
MAX_HIGHLIGHTED_CHARACTERS = 40_000
MAX_LINE_LENGTH = 1_000

COLOURS = {
    Comment: "comment",
    Comment.Preproc: "keyword",
    Keyword: "keyword",
    Operator.Word: "keyword",
    Name.Tag: "keyword",
    Name.Function: "name",
    Name.Class: "name",
    Name.Decorator: "name",
    Name.Attribute: "name",
    Name.Builtin: "constant",
    Keyword.Constant: "constant",
    Number: "constant",
    String: "string",
    Generic.Inserted: "string",
    Generic.Deleted: "keyword",
}


def render_block(code: str, language: str) -> str:
    return (
        f'<div class="code"><div class="code-bar"><span>{escape(language[:30])}</span>'
        '<button type="button" data-copy-code>Copy</button></div>'
        f'<pre tabindex="0"><code>{render_lines(code, language)}</code></pre></div>'
    )


def render_lines(code: str, language: str) -> str:
    rows: list[list[str]] = [[]]
    for kind, text in _tokenize(code, language.lower()):
        colour = _get_colour(kind)
        for number, part in enumerate(escape(text, quote=False).split("\n")):
            if number:
                rows[-1].append("\n")
                rows.append([])
            if part:
                rows[-1].append(f'<span class="hl-{colour}">{part}</span>' if colour else part)
    return "".join(f'<span class="line">{"".join(row)}</span>' for row in rows if row)


def _tokenize(code: str, language: str) -> Iterable[tuple[_TokenType, str]]:
    if (
        language in _list_languages()
        and len(code) <= MAX_HIGHLIGHTED_CHARACTERS
        and max(map(len, code.split("\n"))) <= MAX_LINE_LENGTH
    ):
        tokens = [token for chunk in _split_chunks(code) for token in _get_lexer(language).get_tokens(chunk)]
        if "".join(text for _, text in tokens) == code:  # a few lexers drop what they do not expect
            return tokens
    return [(Text, code)]


def _split_chunks(code: str) -> Iterator[str]:
    """Cut where a blank line precedes an unindented one, which is seldom inside a string, or else between lines."""
    while len(code) > CHUNK_CHARACTERS:
        gaps = [gap.end() for gap in re.finditer(r"\n\n(?=\S)", code[:CHUNK_CHARACTERS])]
        end = gaps[-1] if gaps else code.rindex("\n", 0, CHUNK_CHARACTERS) + 1
        yield code[:end]
        code = code[end:]
    yield code


@cache
def _list_languages() -> frozenset[str]:
    return frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases)


@cache
def _get_lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, stripnl=False, ensurenl=False, startinline=True)


@cache
def _get_colour(kind: _TokenType) -> str:
    return COLOURS.get(kind) or (_get_colour(kind.parent) if kind.parent else "")
