"""Markdown to HTML. Output is text: it holds no HTML of the model's, loads nothing and carries no style attribute.

Each block becomes exactly one element and depends on no other block, which is what `incremental` builds on.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from html import escape

from markdown_it import MarkdownIt
from markdown_it.token import Token

from webapp.replies.markdown import code, emphasis, maths, tables

MAX_CACHED_LENGTH = 8_000
SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
BARE_LINK = re.compile(r"""(https?://(?:[^\s<>()"]|\([^\s<>()"]*\))+(?<![.,;:!?'*]))""")
CELL_LINE_BREAK = re.compile(r"(<code>[^<]*</code>|<[^>]*>)|&lt;br ?/?&gt;", re.IGNORECASE)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(SAFE_LINK.match(url))


_parser = _Parser("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("reference")
_parser.inline.ruler.before("escape", "maths", maths.parse_inline_maths)
_parser.block.ruler.after("fence", "maths", maths.parse_maths_block, {"alt": ["paragraph", "blockquote", "list"]})
_parser.block.ruler.at("table", tables.parse_table, {"alt": ["paragraph"]})
_parser.inline.ruler.at("emphasis", emphasis.parse_emphasis)
parse = _parser.parse


def render(text: str) -> str:
    return _render(text) if len(text) <= MAX_CACHED_LENGTH else _render.__wrapped__(text)


@lru_cache(maxsize=400)
def _render(text: str) -> str:
    return render_tokens(parse(text.replace("\r", "")))


def get_language(fence: Token) -> str:
    return "".join(fence.info.split()[:1])


def render_tokens(tokens: Sequence[Token]) -> str:
    parts = []
    in_link = False
    for token in tokens:
        match token.type:
            case "inline":
                content = render_tokens(token.children or [])
                parts.append(_restore_line_breaks(content) if token.info == tables.CELL else content)
            case "text":
                parts.append(escape(token.content, quote=False) if in_link else _render_text_with_links(token.content))
            case "link_open":
                parts.append(_render_link_tag(str(token.attrs["href"])))
                in_link = True
            case "image":
                label = escape(token.content or "image")
                parts.append(label if in_link else f"{_render_link_tag(str(token.attrs['src']))}{label}</a>")
            case _:
                parts.append(_render_element(token))
                in_link = in_link and token.type != "link_close"
    return "".join(parts)


def _restore_line_breaks(cell_html: str) -> str:
    """A table cell has no other way to break a line than `<br>`. Inside code and tags it stays text."""
    return CELL_LINE_BREAK.sub(lambda match: match[1] or "<br>", cell_html)


def _render_element(token: Token) -> str:
    match token.type:
        case "softbreak" | "hardbreak":
            return "<br>"
        case "code_inline":
            return f"<code>{escape(token.content, quote=False)}</code>"
        case "fence" | "code_block":
            return code.render_block(token.content, get_language(token))
        case "maths":
            return maths.render_mathml(token.content, token.block)
        case "maths_block":
            latex, closed, suffix = token.content[2:].partition(token.markup)
            body = maths.render_mathml(latex.strip(), True) + escape(suffix) if closed else escape(token.content)
            return f"<p>{body}</p>"
        case "table_open":
            return '<div class="table" tabindex="0"><table>'
        case "table_close":
            return "</table></div>"
        case "th_open" | "td_open" if token.info:
            return f'<{token.tag} class="align-{token.info}">'
        case "ordered_list_open" if "start" in token.attrs:
            return f'<ol start="{int(token.attrs["start"])}">'
    return f"</{token.tag}>" if token.nesting < 0 else f"<{token.tag}>"


def _render_link_tag(url: str) -> str:
    return f'<a href="{escape(url)}" target="_blank" rel="noopener noreferrer nofollow">' if url else "<a>"


def _render_text_with_links(text: str) -> str:
    return "".join(
        f"{_render_link_tag(part)}{escape(part)}</a>" if number % 2 else escape(part, quote=False)
        for number, part in enumerate(BARE_LINK.split(text))
    )
