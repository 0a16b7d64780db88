"""From text to token ids, such that only a chat template can write a control token."""

import re
import threading
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

from inference.chat.reasoning import THINK_TAGS
from inference.chat.template import get_template_source
from inference.errors import ContextFull, Refused
from inference.llm.documents import find_document_start_id

BREAK = "\ud800"  # Text is tokenized in pieces that end here. No valid text holds a lone surrogate.
_SLICE = 20_000  # characters that are tokenized at a time, when all that matters is whether a text is too long


class TextEncoder:
    """Thread-safe. What a template is given goes through `escape`, and what it renders through `encode`."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._lock = threading.Lock()  # The options of a call are state inside the tokenizer.

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """The ids of the special tokens, and of the other added tokens that the template writes or the parser reads."""
        marks = get_template_source(self._tokenizer) + THINK_TAGS.write("") + "<tool_call></tool_call>"
        return {
            token.content: i
            for i, token in self._tokenizer.added_tokens_decoder.items()
            if token.special or i in self._stop_ids or (len(token.content.strip()) > 2 and token.content in marks)
        }

    @cached_property
    def start_id(self) -> int:
        with self._lock:
            return find_document_start_id(self._tokenizer)

    @cached_property
    def bos(self) -> list[int]:
        """The BOS token, where the tokenizer adds one."""
        with self._lock:
            ids = self._tokenizer.encode("a")
        return ids[:1] if ids[:1] == [self._tokenizer.bos_token_id] else []

    def encode_plain(self, text: str) -> list[int]:
        return self._tokenize(text, split_special_tokens=True)

    def escape(self, value: Any, is_name: bool = False) -> Any:
        """Put a BREAK inside every control token that a string spells, so that it is tokenized as ordinary text."""
        if isinstance(value, dict):
            return {self.escape(key, True): self.escape(item, key == "name") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        value = written = self._control_start.sub(lambda match: match[0] + BREAK, value)
        # A template can also complete a control token: by deleting a flag in it, or by making a tag of a name.
        for flag in self._deleted_flags:
            written = written.replace(flag, "")
        if is_name and not value.isidentifier():
            written = f"<{written}>"
        if written != value and self._control_start.search(written):
            raise Refused("The model's chat template would turn some of this text into a control token.")
        return value

    def encode(self, text: str, before: str = "") -> list[int]:
        """The ids of a template's text, where it follows `before`."""
        first, *later = text.split(BREAK)
        ids = self._encode_continuation(before[-200:].rpartition(BREAK)[2], first) if before else self._tokenize(first)
        return ids + [token for chunk in later for token in self._encode_continuation("\n", chunk)]

    def check_length(self, text: str, limit: int | None) -> str:
        """Gives the text back, or refuses one that is far over `limit` tokens, having tokenized about that many."""
        if limit is not None and len(text) > 4 * limit + _SLICE:
            count = 0
            for start in range(0, len(text), _SLICE):
                # A cut through a word adds a few tokens.
                count += len(self._tokenize(text[start : start + _SLICE].replace(BREAK, ""))) - 16
                if count > limit:
                    raise make_context_full_error(
                        f"about {count * len(text) // min(start + _SLICE, len(text)):,}", limit
                    )
        return text

    @cached_property
    def _control_start(self) -> re.Pattern[str]:
        """Matches the first character of a control token."""
        groups = _group_by_first_character(spelling for spelling in self.control_tokens if len(spelling) > 1)
        return re.compile(
            "|".join(f"{first}(?={_build_trie_pattern(rests)})" for first, rests in groups.items()) or "(?!)"
        )

    @cached_property
    def _deleted_flags(self) -> list[str]:
        """Such as SmolLM3's `/no_think`."""
        return re.findall(r"""replace\(["']([^"']+)["'], *(?:""|'')\)""", get_template_source(self._tokenizer))

    def _encode_continuation(self, before: str, text: str) -> list[int]:
        """Alone, a text would get SentencePiece's leading space. So it follows text that it does not merge with."""
        for anchor in before, "\n", "0":
            start, ids = self._tokenize(anchor), self._tokenize(anchor + text)
            if ids[: len(start)] == start:
                return ids[len(start) :]
        return self._tokenize(text)

    def _tokenize(self, text: str, split_special_tokens: bool = False) -> list[int]:
        with self._lock:
            return self._tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
            )


def make_context_full_error(count: str, limit: int) -> ContextFull:
    return ContextFull(f"The prompt takes {count} tokens, and the model's context has room for {limit:,}. Shorten it.")


def _group_by_first_character(words: Iterable[str]) -> dict[str, list[str]]:
    """An escaped first character -> the rest of each word that starts with it."""
    groups = groupby(sorted(words), lambda word: word[0])
    return {re.escape(first): [word[1:] for word in group] for first, group in groups}


def _build_trie_pattern(words: list[str]) -> str:
    """A pattern in the shape of a trie, so that a thousand reserved tokens cost no more to look for than one."""
    if "" in words:
        return ""
    branches = [first + _build_trie_pattern(rests) for first, rests in _group_by_first_character(words).items()]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
