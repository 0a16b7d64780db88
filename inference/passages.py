"""Retrieved passages as text inside a user message.

Because passages are part of the message, every stored prompt keeps what the model saw, and a model is trained on
the same tokens that it is served. The chat format escapes control tokens in them as in any other user text.
"""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass

from inference.messages import Message

ATTACHMENT_PREFIX = "attachment: "  # of the source of a passage that the user attached
_BLOCK_START = "<documents>\n"
_BLOCK_END = "</documents>\n\n"
_PASSAGE = re.compile(r'<document source="([^"\n]*)">\n(.*?)\n</document>\n', re.DOTALL)
# A passage cannot open or close one of these tags: its own "<" gets a backslash, which parsing removes again.
_TAG = re.compile(r"<(\\*/?documents?\b)", re.IGNORECASE)
_ESCAPED_TAG = re.compile(r"<\\(\\*/?documents?\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Passage:
    text: str
    source: str  # the file's path, followed by the passage's headings
    url: str = ""  # of the page that shows the passage; never part of a prompt

    @property
    def is_attachment(self) -> bool:
        return self.source.startswith(ATTACHMENT_PREFIX)


def format_passages(passages: Sequence[Passage], text: str) -> str:
    """Return the content of a user message that holds `passages` and then `text`."""
    if not passages:
        return text
    return _BLOCK_START + "".join(map(_format_passage, passages)) + _BLOCK_END + text


def _format_passage(passage: Passage) -> str:
    source = " ".join(passage.source.split()).replace("&", "&amp;").replace('"', "&quot;").replace("<", "&lt;")
    text = _TAG.sub(r"<\\\1", passage.text)
    return f'<document source="{source}">\n{text}\n</document>\n'


def split_passages(content: str) -> tuple[list[Passage], str]:
    """Invert `format_passages`. Content that it did not write is returned unchanged, with no passages."""
    if not content.startswith(_BLOCK_START):
        return [], content
    passages = []
    position = len(_BLOCK_START)
    while match := _PASSAGE.match(content, position):
        passages.append(Passage(_ESCAPED_TAG.sub(r"<\1", match[2]), html.unescape(match[1])))
        position = match.end()
    if not passages or not content.startswith(_BLOCK_END, position):
        return [], content
    return passages, content[position + len(_BLOCK_END) :]


def find_last_user_index(messages: Sequence[Message]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index]["role"] == "user"), None)


def get_passages(messages: Sequence[Message]) -> list[Passage]:
    """Return the passages of the last user message."""
    index = find_last_user_index(messages)
    return [] if index is None else split_passages(messages[index]["content"])[0]


def with_passages(messages: Sequence[Message], passages: Sequence[Passage]) -> list[Message]:
    """Return `messages` with `passages` in the last user message, in place of any that it has."""
    result = list(messages)
    index = find_last_user_index(messages)
    if index is not None:
        _, text = split_passages(messages[index]["content"])
        result[index] = messages[index] | {"content": format_passages(passages, text)}
    return result
