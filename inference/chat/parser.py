"""The one streaming parser: from the tokens that a model writes to its reasoning, its answer and its tool calls."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from inference.chat.calls import CallSyntax
from inference.chat.reasoning import THINK_TAGS, ReasoningSyntax
from inference.messages import Tool, ToolCall, generate_call_id
from inference.protocol import Token
from inference.stops import find_partial_match

# "header": before the first text of a message, where a mark can still say what kind of message it is.
Region = Literal["header", "reasoning", "answer", "calls"]
_Segment = tuple[Literal["mark", "reasoning", "answer"], str]


class ControlTokens:
    """Gives each control token a character that no text can hold: a lone surrogate.

    So a mark matches only where the model wrote its tokens, and not where it spelled them out of ordinary ones.
    """

    def __init__(self, spellings: Iterable[str] = (), hidden: Iterable[str] = ()) -> None:
        self.symbols = {
            spelling: chr(0xD800 + i) for i, spelling in enumerate(sorted(spellings, key=len, reverse=True))
        }
        self._spelled = {ord(symbol): spelling for spelling, symbol in self.symbols.items()}
        self._shown = self._spelled | {ord(self.symbols[spelling]): "" for spelling in hidden}

    def encode(self, mark: str) -> str:
        for spelling, symbol in self.symbols.items():
            mark = mark.replace(spelling, symbol)
        return mark

    def decode(self, text: str) -> str:
        return text.translate(self._spelled)

    def to_visible_text(self, text: str) -> str:
        """For a reader: with special tokens left out, as decoding leaves them out."""
        return text.translate(self._shown)


@dataclass(slots=True)
class ParsedDelta:
    reasoning: str = ""
    answer: list[Token] = field(default_factory=list)  # each cut to the part of its text that is in the answer


class ReplyParser:
    """Holds text back while it may be part of a mark. What it gives out is final, however the text was split."""

    def __init__(
        self,
        reasoning_syntax: ReasoningSyntax = THINK_TAGS,
        controls: ControlTokens | None = None,
        calls: CallSyntax | None = None,
        tools: Sequence[Tool] = (),
        region: Region = "header",
        strip_leading_space: bool = False,
    ) -> None:
        self.tool_calls: list[ToolCall] = []  # set by `finish`
        self._controls = controls or ControlTokens()
        self._calls, self._tools = calls, tools
        self._region, self._strip_leading_space = region, strip_leading_space
        self._text = ""  # not yet sorted into pieces
        self._tokens: deque[Token] = deque()  # whose text is not all sorted yet
        self._classified: list[_Segment] = []  # of the first of those tokens
        openings: dict[str, Region] = dict.fromkeys(calls.get_openings(tools) if calls else (), "calls")
        ends_message: dict[str, Region] = {reasoning_syntax.close: "header"}
        headers: dict[str, Region] = {reasoning_syntax.open: "reasoning", reasoning_syntax.resume: "header"}
        headers.update((header, "answer") for header in reasoning_syntax.answer_headers)
        marks: dict[Region, dict[str, Region]] = {
            "header": headers | ends_message | openings,
            "reasoning": ends_message,
            "answer": (ends_message if reasoning_syntax.resume else {})
            | (openings if calls and calls.after_text else {}),
        }
        self._marks = {
            region: {self._controls.encode(mark.strip()): following for mark, following in region_marks.items() if mark}
            for region, region_marks in marks.items()
        }

    def feed(self, token: Token) -> ParsedDelta:
        """Take the next token. A control token's text is its symbol in `ControlTokens`."""
        is_settled = self._region == "answer" and not (self._marks["answer"] or self._strip_leading_space)
        if is_settled and token.text and not self._tokens:  # No mark can follow, so nothing is held back.
            text = self._controls.to_visible_text(token.text)
            return ParsedDelta(answer=[token if text == token.text else replace(token, text=text)])
        self._tokens.append(token)
        self._text += token.text
        return self._group_by_token(self._iter_segments())

    def finish(self) -> ParsedDelta:
        remainder, self._text = self._text, ""
        if self._region == "calls" and self._calls:
            spelled = self._controls.decode(remainder)
            functions, left = self._calls.read(spelled, self._tools)
            self.tool_calls = [
                ToolCall(type="function", function=function, id=generate_call_id()) for function in functions
            ]
            if functions:
                parsed = self._group_by_token([("mark", remainder)])
                parsed.answer += [Token(left, 0.0)] if left else []
                return parsed
        if self._strip_leading_space and remainder.isspace():
            return self._group_by_token([("mark", remainder)])
        return self._group_by_token(
            [("reasoning" if self._region == "reasoning" else "answer", remainder)] if remainder else []
        )

    def _iter_segments(self) -> Iterator[_Segment]:
        """Consume all of the text whose kind is certain."""
        while self._text and self._region != "calls":
            marks, text = self._marks[self._region], self._text
            start = len(text) - len(text.lstrip())
            if self._region == "header":
                if mark := next((mark for mark in marks if text.startswith(mark, start)), None):
                    yield from self._switch_region(marks[mark], start + len(mark))
                elif any(mark.startswith(text[start:]) for mark in marks):
                    return
                else:
                    self._region = "answer"
            elif self._strip_leading_space and start:
                yield "mark", self._consume(start)
            else:
                self._strip_leading_space = False
                at, mark = min(((at, mark) for mark in marks if (at := text.find(mark)) >= 0), default=(0, ""))
                # White space before a mark belongs to the mark.
                certain = len(text[: at if mark else find_partial_match(text, marks)].rstrip()) if marks else len(text)
                if certain:
                    yield self._region, self._consume(certain)
                if not mark:
                    return
                yield from self._switch_region(marks[mark], at + len(mark) - certain)

    def _switch_region(self, region: Region, mark_length: int) -> Iterator[_Segment]:
        self._region, self._strip_leading_space = region, True
        if region != "calls":  # Their opening is read with them.
            yield "mark", self._consume(mark_length)

    def _consume(self, length: int) -> str:
        consumed, self._text = self._text[:length], self._text[length:]
        return consumed

    def _group_by_token(self, segments: Iterable[_Segment]) -> ParsedDelta:
        """Give out each token once all of its text is sorted, so that it is reported once, with its probability."""
        parsed = ParsedDelta()
        for kind, text in segments:
            while text:
                token = self._tokens[0]
                missing = len(token.text) - sum(len(part) for _, part in self._classified)
                self._classified.append((kind, text[:missing]))
                if len(text) >= missing:
                    self._emit_token(self._tokens.popleft(), parsed)
                text = text[missing:]
        return parsed

    def _emit_token(self, token: Token, parsed: ParsedDelta) -> None:
        parts, self._classified = self._classified, []
        parsed.reasoning += self._controls.to_visible_text("".join(text for kind, text in parts if kind == "reasoning"))
        if answer := [text for kind, text in parts if kind == "answer"]:
            parsed.answer.append(replace(token, text=self._controls.to_visible_text("".join(answer))))
