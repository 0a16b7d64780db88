"""Stop strings, for every kind of model."""

from collections.abc import Iterable

from inference.protocol import Token


def find_partial_match(text: str, strings: Iterable[str]) -> int:
    """Where the longest end of `text` starts that begins one of `strings`; `len(text)` if none does."""
    earliest = len(text)
    for string in strings:
        at = text.find(string[0], max(0, len(text) - len(string)), earliest)
        while at >= 0 and not string.startswith(text[at:]):
            at = text.find(string[0], at + 1, earliest)
        earliest = at if at >= 0 else earliest
    return earliest


class StopFilter:
    """Holds tokens back while they may be the start of a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._pending: list[Token] = []
        self.stopped = False

    def add(self, token: Token) -> list[Token]:
        """The tokens that can be shown now. The last before a stop string is cut short of it."""
        self._pending.append(token)
        text = "".join(token.text for token in self._pending)
        match_offsets = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.stopped = bool(match_offsets)
        safe_length = min(match_offsets) if match_offsets else find_partial_match(text, self._stops)
        released = []
        while self._pending and len(self._pending[0].text) <= safe_length:
            released.append(self._pending.pop(0))
            safe_length -= len(released[-1].text)
        if match_offsets and safe_length:
            self._pending[0].text = self._pending[0].text[:safe_length]
            released.append(self._pending[0])
        return released

    def flush(self) -> list[Token]:
        """Return the tokens that were held back when the text ended."""
        return [] if self.stopped else self._pending
