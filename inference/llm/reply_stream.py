"""From the token ids of one sample to its events."""

from collections.abc import Sequence

from inference.chat.parser import ParsedDelta, ReplyParser
from inference.llm.chat_format import ChatFormat
from inference.llm.detokenizer import Detokenizer
from inference.protocol import Delta, Event, Finish, Generate, Token
from inference.stops import StopFilter


class ReplyStream:
    """Detokenizes, parts the reasoning and tool calls from the answer, and looks for stop strings in the answer."""

    def __init__(
        self, request: Generate, chat: ChatFormat, detokenizer: Detokenizer, parser: ReplyParser, finish: Finish
    ) -> None:
        self.finished = False
        self._request, self._chat, self._detokenizer, self._parser = request, chat, detokenizer, parser
        self._finish = finish
        self._stops = StopFilter(request.sampling.stop)

    @property
    def length(self) -> int:
        """In tokens."""
        return self._finish.completion_tokens

    def add(self, token: int, logprob: float = 0.0, top: Sequence[tuple[int, float]] = ()) -> list[Event]:
        """The events that one more token gives. After a stop token or a stop string, the last is the Finish."""
        if self.finished:
            return []
        self._finish.completion_tokens += 1
        if token in self._chat.stop_ids:
            return self._finalize(stopped=True)
        alternatives = [(self._detokenizer.peek(other), value) for other, value in top]
        symbol = "" if isinstance(self._request.prompt, str) else self._chat.get_symbol(token)
        events = self._make_deltas(
            self._parser.feed(Token(symbol or self._detokenizer.add(token), logprob, alternatives))
        )
        return events + self._finalize(stopped=True) if self._stops.stopped else events

    def finish_at_limit(self) -> list[Event]:
        """The last events of a sample that has reached its token limit."""
        return [] if self.finished else self._finalize(stopped=False)

    def _finalize(self, stopped: bool) -> list[Event]:
        self.finished = True
        events = [] if self._stops.stopped else self._make_deltas(self._parser.finish(), last=True)
        calls = self._parser.tool_calls if self._request.parallel_tool_calls else self._parser.tool_calls[:1]
        self._finish.tool_calls = calls
        self._finish.reason = "length" if not (stopped or self._stops.stopped) else "tool_calls" if calls else "stop"
        return [*events, self._finish]

    def _make_deltas(self, parsed: ParsedDelta, last: bool = False) -> list[Event]:
        visible_tokens: list[Token] = []
        for token in parsed.answer:
            if not self._stops.stopped:
                visible_tokens += self._stops.add(token)
        if last:
            visible_tokens += self._stops.flush()
        text, tokens = (
            "".join(token.text for token in visible_tokens),
            [] if self._request.logprobs is None else visible_tokens,
        )
        return [Delta(self._finish.index, text, tokens, parsed.reasoning)] if text or tokens or parsed.reasoning else []
