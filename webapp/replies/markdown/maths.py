r"""LaTeX between `$`, `$$`, `\(` or `\[` as MathML, which browsers typeset with no script or font to fetch."""

import re
from functools import lru_cache
from html import escape, unescape
from xml.etree.ElementTree import Element

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

MAX_LATEX_LENGTH = 2_000
# Macros let a few characters expand without limit.
EXPANDS = re.compile(r"\\(?:[gex]?def|let|(?:re)?new[a-z]+|DeclareMathOperator)(?![a-z])")
# Pandoc's rule keeps prices out: no space just inside the dollars, and no digit just after them.
INLINE = re.compile(
    r"\$\$(?P<dollars>[^$]+)\$\$"
    r"|\\\[(?P<brackets>(?:[^\\]|\\[^][])+)\\\]"
    r"|\\\((?P<parentheses>(?:[^\\]|\\[^()])+)\\\)"
    r"|\$(?!\s)(?P<dollar>(?:[^$\\\n`]|\\.)+)(?<!\s)\$(?!\w)"
)
CLOSERS = {"$$": "$$", "\\[": "\\]"}
TAGS = re.compile(r"m(?:ath|[inos]|row|text|space|frac|sqrt|root|style|padded|phantom|enclose|table|t[rd]|su[bp])")
SCRIPTS = {"msubsup", "munder", "mover", "munderover", "mmultiscripts", "mprescripts", "none"}
ATTRIBUTES = re.compile(
    r"accent(?:under)?|column(?:align|span)|depth|display(?:style)?|fence|form|height|largeop|linethickness|[lr]space"
    r"|mathvariant|m(?:ax|in)size|movablelimits|notation|scriptlevel|separator|stretchy|symmetric|width"
)


@lru_cache(maxsize=1024)
def render_mathml(latex: str, display: bool) -> str:
    """What cannot be typeset is shown as it was written."""
    from latex2mathml.converter import convert_to_element

    if len(latex) <= MAX_LATEX_LENGTH and not EXPANDS.search(latex):
        try:
            markup = _serialize_allowed(convert_to_element(latex, display="block" if display else "inline"))
        except Exception:  # the converter's errors have no common base, and include IndexError and StopIteration
            pass
        else:
            return f'<span class="maths" tabindex="0">{markup}</span>' if display else markup
    return f"<code>{escape(latex)}</code>"


def _serialize_allowed(element: Element) -> str:
    """The converter passes links, styles and raw text through, so its tree is written out from a list of names."""
    tag = element.tag if TAGS.fullmatch(element.tag) or element.tag in SCRIPTS else "mrow"
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if ATTRIBUTES.fullmatch(name))
    text = escape(unescape(element.text or ""), quote=False)
    if tag == "mi" and len(text) > 1 and text.isalpha():  # such as log, which TeX sets apart from its argument
        attributes += ' class="function"'
    return f"<{tag}{attributes}>{text}{''.join(map(_serialize_allowed, element))}</{tag}>"


def parse_inline_maths(state: StateInline, silent: bool) -> bool:
    if state.src[state.pos] not in "$\\":
        return False
    match = INLINE.match(state.src, state.pos, min(state.posMax, state.pos + MAX_LATEX_LENGTH))
    if not match or not match.lastgroup:
        return False
    if not silent:
        token = state.push("maths", "math", 0)
        token.content = match[match.lastgroup].strip()
        token.block = match.lastgroup in ("dollars", "brackets")
    state.pos = match.end()
    return True


def parse_maths_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula over several lines, which may start with `-` or `=` without becoming a list or a heading."""

    def get_line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    closer = CLOSERS.get(get_line(start)[:2])
    if closer is None or closer in get_line(start)[2:] or state.is_code_block(start):
        return False
    if silent:
        return True
    rows = [get_line(start)]
    for number in range(start + 1, end):
        if state.isEmpty(number) or state.sCount[number] < state.blkIndent:
            break
        rows.append(get_line(number))
        if closer in rows[-1]:
            break
    state.line = start + len(rows)
    token = state.push("maths_block", "math", 0)
    token.map, token.content, token.markup = [start, state.line], "\n".join(rows), closer
    return True
