"""Render a reply as it grows, at a cost per character that does not depend on how much came before.

`update` gives patches for `applyPatches` in static/replies/markdown.js. A patch is either a string, which is text
to add at the very end, or `(path, start, html)`: in the element that the child numbers `path` lead to, the children
from number `start` on become `html`. No patch reaches into a finished block, and after `finish` the page holds
exactly what `render_message` gives for the whole message.
"""

import re

from markdown_it.token import Token

from inference.messages import Message
from webapp.replies.markdown import code
from webapp.replies.markdown.messages import DETAILS_TEMPLATE, render_message, render_tool_calls
from webapp.replies.markdown.render import get_language, parse, render_tokens

Patch = str | tuple[tuple[int, ...], int, str]

MARKUP = re.compile(r"[\n\\`*_~$|\[\]()<>&]")
LETTER = re.compile(r"[^\W\d_]")
LISTS = ("bullet_list_open", "ordered_list_open")
# Where a block keeps its lines, items or rows.
PARTS_PATH = {"fence": (1, 0), "table_open": (0, 1)} | dict.fromkeys(LISTS, ())
# Each character that arrives pays for parsing this many. A block that cannot be taken apart, such as one endless
# paragraph, is therefore parsed ever more rarely, and grows as plain text in between.
CREDIT_PER_CHARACTER = 6
INITIAL_CREDIT = 4_000


class IncrementalRenderer:
    """Reasoning grows inside its fold until the answer begins. Any that comes later is shown by `finish`."""

    def __init__(self) -> None:
        self._reasoning = self._text = ""  # as far as they have been rendered
        self._reasoning_blocks: _Blocks | None = None
        self._answer_blocks: _Blocks | None = None

    def estimate_cost(self, text: str, reasoning: str) -> int:
        """The most characters that `update` would parse."""
        blocks = self._answer_blocks or self._reasoning_blocks
        new = len(text) - len(self._text) + (0 if self._answer_blocks else len(reasoning) - len(self._reasoning))
        return new + (blocks.open_characters if blocks else 0)

    def update(self, text: str, reasoning: str = "") -> list[Patch]:
        """Takes the whole text and reasoning so far."""
        patches: list[Patch] = []
        if self._answer_blocks is None:
            if self._reasoning_blocks is None and reasoning.strip():
                self._reasoning_blocks = _Blocks((0, 1), 0)
                patches.append(((), 0, DETAILS_TEMPLATE.format("Reasoning", "")))
            if self._reasoning_blocks and len(reasoning) > len(self._reasoning):
                patches += self._reasoning_blocks.append(reasoning[len(self._reasoning) :])
                self._reasoning = reasoning
            if text.strip():
                patches += self._reasoning_blocks.finish() if self._reasoning_blocks else []
                self._answer_blocks = _Blocks((), 1 if self._reasoning_blocks else 0)
        if self._answer_blocks and len(text) > len(self._text):
            patches += self._answer_blocks.append(text[len(self._text) :])
            self._text = text
        return patches

    def finish(self, message: Message) -> list[Patch]:
        text, reasoning = message["content"], message.get("reasoning_content", "")
        if self._answer_blocks and reasoning == self._reasoning and text.startswith(self._text):
            return self._answer_blocks.finish(text[len(self._text) :], render_tool_calls(message.get("tool_calls", ())))
        return [((), 0, render_message(message))]


class _Blocks:
    """The blocks inside one element. Only the source of those still open is kept."""

    def __init__(self, path: tuple[int, ...], finished: int) -> None:
        self.path, self.finished = path, finished
        self.source = ""
        self.pending_text = ""
        self.credit = INITIAL_CREDIT
        self.plain: re.Pattern[str] | None = None  # text without this may simply be added to the last line
        # The complete lines, items or rows of a long first block are on the page and cut out of `source`.
        self.cut: list[str] = []
        self.cut_at = self.cut_parts = self.cut_characters = 0

    @property
    def open_characters(self) -> int:
        return len(self.source) + self.cut_characters

    def append(self, text: str) -> list[Patch]:
        text = text.replace("\r", "")
        self.source += text
        self.pending_text += text
        self.credit += CREDIT_PER_CHARACTER * len(text)
        if not text.strip():
            return []
        # Some credit is kept back for a new line, which may end the block.
        affordable = self.credit >= len(self.source) * (1 if "\n" in self.pending_text else 2)
        if not affordable or (self.plain and not self.plain.search(self.pending_text)):
            text, self.pending_text = self.pending_text, ""
            return [text]
        self.credit -= len(self.source)
        return self._parse()

    def finish(self, text: str = "", trailing_html: str = "") -> list[Patch]:
        self.source += text.replace("\r", "")
        self._restore()
        return [(self.path, self.finished, render_tokens(parse(self.source)) + trailing_html)]

    def _parse(self) -> list[Patch]:
        lines, blocks = self.source.split("\n"), _split(parse(self.source))
        if not blocks:
            return []
        closed = max(
            (n for n in range(1, len(blocks)) if _is_final_block_start(lines, _get_start_line(blocks[n]))), default=0
        )
        if self.cut_parts and closed:
            self._restore()
            return self._parse()
        self._update_plain_pattern(blocks[-1], lines[-1])
        first, inside = blocks[0], PARTS_PATH.get(blocks[0][0].type)
        patches: list[Patch]
        if self.cut_parts and inside is not None:
            patches = [
                ((*self.path, self.finished, *inside), self.cut_parts, _render_parts(first)),
                (self.path, self.finished + 1, "".join(map(render_tokens, blocks[1:]))),
            ]
        elif self.cut_parts:  # what is left reads as another kind of block
            self._restore()
            return self._parse()
        else:
            patches = [(self.path, self.finished, "".join(map(render_tokens, blocks)))]
        if closed:
            self.finished += closed
            self.source = "\n".join(lines[_get_start_line(blocks[closed]) :])
        elif len(blocks) == 1:
            self._detach_complete_parts(first, lines)
        return patches

    def _update_plain_pattern(self, block: list[Token], line: str) -> None:
        """Decide what can be added to the last line without parsing, and show open emphasis as if it were closed."""
        leaf = next(token for token in reversed(block) if token.nesting >= 0)
        self.pending_text = "" if leaf.type == "fence" and line else self.source[len(self.source.rstrip()) :]
        self.plain = None
        if not LETTER.search(line) or line.lstrip().startswith(("```", "~~~")) or block[0].type == "table_open":
            return
        if leaf.type == "fence":
            self.plain = re.compile("\n")
        elif leaf.type == "inline":
            last = leaf.content.rpartition("\n")[2]
            closer = "`" if last.count("`") % 2 else "**" if last.count("**") % 2 else ""
            if closer and 0 < len(last.rpartition(closer)[2]) < 80:
                leaf.children = parse(leaf.content + closer)[1:2]
            else:
                self.plain = MARKUP

    def _detach_complete_parts(self, block: list[Token], lines: list[str]) -> None:
        kind, top, end = block[0].type, _get_start_line(block), len(lines) - 1
        if kind in LISTS:
            starts = [_get_start_line(item) for item in _split(block[1:-1])]
            starts = [start for start in starts if start < end or LETTER.search(lines[start])]
            start, end, parts = top, max(starts, default=top), len(starts) - 1
        elif kind == "table_open":
            start, parts = top + 2, len(_split_rows(block)) - bool(lines[-1].strip())
            end = start + parts
        elif kind == "fence" and not _is_inside_multiline_literal(block[0].content):
            start, parts = top + 1, block[0].content.count("\n")
            end = start + parts
        else:
            return
        if parts > 0 and end < len(lines):
            head = "".join(line + "\n" for line in lines[:start])
            self.cut.append("".join(line + "\n" for line in lines[start:end]))
            self.cut_characters += len(self.cut[-1])
            self.cut_at, self.cut_parts = len(head), self.cut_parts + parts
            self.source = head + "\n".join(lines[end:])

    def _restore(self) -> None:
        self.source = self.source[: self.cut_at] + "".join(self.cut) + self.source[self.cut_at :]
        self.cut, self.cut_parts, self.cut_characters = [], 0, 0


def _split(tokens: list[Token]) -> list[list[Token]]:
    """One list of tokens for each outermost element."""
    groups: list[list[Token]] = []
    for token in tokens:
        if token.level == tokens[0].level and token.nesting >= 0:
            groups.append([])
        groups[-1].append(token)
    return groups


def _get_start_line(block: list[Token]) -> int:
    return block[0].map[0] if block[0].map else 0


def _is_final_block_start(lines: list[str], start: int) -> bool:
    """Whether a block starts on this line whatever comes next. A table is only known by its second line."""
    last = len(lines) - 1
    after_gap = not lines[start - 1].strip(" \t")
    return start < last - 1 or (after_gap and (start < last or bool(LETTER.search(lines[start]))))


def _split_rows(table: list[Token]) -> list[list[Token]]:
    body = next((number for number, token in enumerate(table) if token.type == "tbody_open"), len(table))
    return _split(table[body + 1 : -2])


def _render_parts(block: list[Token]) -> str:
    if block[0].type == "fence":
        return code.render_lines(block[0].content, get_language(block[0]))
    return render_tokens(block[1:-1]) if block[0].type in LISTS else "".join(map(render_tokens, _split_rows(block)))


def _is_inside_multiline_literal(source: str) -> bool:
    """Lines of a string or comment are coloured together. A wrong guess is put right when the block ends."""
    return source.count("\n") < 20 and (source.count('"""') % 2 == 1 or source.rfind("/*") > source.rfind("*/"))
