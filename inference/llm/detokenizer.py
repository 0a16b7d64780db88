"""From token ids to text in whole characters."""

from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_WINDOW = 64  # tokens; text that never ends on a whole character must not be decoded again from its start


class Detokenizer:
    """The text that each next token adds. That depends on the tokens before it, which may end inside a character."""

    def __init__(self, tokenizer: Any, before: list[int]) -> None:
        self._tokenizer = tokenizer
        tails = (before[-count:] for count in range(1, 9))
        self._ids = next((ids for ids in tails if self._decode(ids)[:1] not in ("", _INCOMPLETE)), [])
        self._emitted = len(self._ids)  # how many of them have given their text
        self._emitted_text = self._decode(self._ids).rstrip(_INCOMPLETE)

    def peek(self, token: int) -> str:
        """A control token, which adds nothing to a text, is shown by its name."""
        return self._decode([*self._ids, token])[len(self._emitted_text) :] or self._tokenizer.decode([token])

    def add(self, token: int) -> str:
        self._ids.append(token)
        text = self._decode(self._ids)
        complete_text = text.rstrip(_INCOMPLETE)
        new = complete_text[len(self._emitted_text) :]
        if new and complete_text == text:
            self._ids = self._ids[self._emitted :]
            self._emitted, self._emitted_text = len(self._ids), self._decode(self._ids)
        elif len(self._ids) > _MAX_WINDOW:
            self._ids = self._ids[-8:]
            self._emitted, self._emitted_text = 0, self._decode(self._ids).rstrip(_INCOMPLETE)
        else:
            self._emitted_text += new
        return new

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
