"""Splitting Markdown into passages: at every heading, and then between paragraphs, sentences or words."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from webapp.documents.limits import MAX_HEADING_CHARACTERS, MAX_PASSAGE_CHARACTERS

FRONT_MATTER = re.compile(r"---\n(?:[\w-]+:.*\n)(?:.*\n){0,100}?---\n")
FRONT_MATTER_TITLE = re.compile(r"""^title:\s*["']?(.*?)["']?$""", re.MULTILINE)


class Chunk(NamedTuple):
    heading: str  # the headings above the text, outermost first
    text: str


def split_markdown(markdown: str) -> list[Chunk]:
    from semantic_text_splitter import TextSplitter

    splitter = TextSplitter(MAX_PASSAGE_CHARACTERS)
    sections = _iter_sections(_replace_front_matter(markdown))
    return [Chunk(heading, text) for heading, body in sections for text in splitter.chunks(body)]


def _replace_front_matter(markdown: str) -> str:
    """Drop YAML front matter, keeping its title as a heading."""
    front_matter = FRONT_MATTER.match(markdown)
    if front_matter is None:
        return markdown
    title = FRONT_MATTER_TITLE.search(front_matter[0])
    body = markdown[front_matter.end() :]
    return f"# {title[1]}\n{body}" if title and not body.lstrip().startswith("# ") else body


def _iter_sections(markdown: str) -> Iterator[tuple[str, str]]:
    """Yield (headings, body) for each section. A heading with nothing below it is its own body."""
    from markdown_it import MarkdownIt

    tokens = MarkdownIt("commonmark", {"html": False}).disable("inline").parse(markdown)
    lines = markdown.split("\n")
    headings: dict[int, str] = {}  # by level

    def make_section(body_lines: list[str], next_level: int) -> tuple[str, str]:
        body = "\n".join(body_lines)
        if not body.strip() and headings and next_level <= max(headings):
            body = headings[max(headings)]
        return " > ".join(filter(None, headings.values()))[:MAX_HEADING_CHARACTERS], body

    start = 0
    for token, inline in pairwise(tokens):
        is_heading = token.type == "heading_open" and token.level == 0
        # A paragraph above a line of hyphens parses as a heading. One that is too long stays in the body.
        if is_heading and token.map and len(inline.content) <= MAX_HEADING_CHARACTERS:
            level = int(token.tag[1])
            yield make_section(lines[start : token.map[0]], level)
            headings = {outer: title for outer, title in headings.items() if outer < level}
            headings[level] = " ".join(inline.content.split())
            start = token.map[1]
    yield make_section(lines[start:], 0)
