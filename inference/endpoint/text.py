"""What some servers leave for us to do to a reply's text: taking the thought out of it, and ending at stop strings."""

from collections.abc import Iterable
from contextlib import aclosing

from inference.chat.parser import ReplyParser
from inference.messages import split_reasoning
from inference.protocol import Delta, Finish, Token
from inference.stops import StopFilter
from inference.streams import Events, collect


async def split_streamed_reasoning(events: Events) -> Events:
    """A server with no reasoning parser sends the thought as the start of the text."""
    parser = ReplyParser()
    async with aclosing(events):
        async for event in events:
            parsed = parser.feed(Token(event.text, 0.0)) if isinstance(event, Delta) else parser.finish()
            text, reasoning = _join_text(parsed.answer), getattr(event, "reasoning", "") + parsed.reasoning
            if text or reasoning:
                yield Delta(0, text, reasoning=reasoning)
            if isinstance(event, Finish):
                yield event


async def split_buffered_reasoning(events: Events) -> Events:
    """Waits for the end. Where the server's chat template opened the thought, only the whole text shows it."""
    [completion] = await collect(events)
    message = split_reasoning(completion.text)
    yield Delta(0, message["content"], reasoning=completion.reasoning + message.get("reasoning_content", ""))
    yield completion.finish


async def truncate_at_stop_string(events: Events, stops: Iterable[str]) -> Events:
    """Hangs up at the first stop string."""
    stop_filter, chunk_count = StopFilter(stops), 0
    async with aclosing(events):
        async for event in events:
            chunk_count += 1
            passed = stop_filter.add(Token(event.text, 0.0)) if isinstance(event, Delta) else stop_filter.flush()
            text, reasoning = _join_text(passed), getattr(event, "reasoning", "")
            if text or reasoning:
                yield Delta(0, text, reasoning=reasoning)
            if stop_filter.stopped or isinstance(event, Finish):
                yield event if isinstance(event, Finish) else Finish(0, "stop", completion_tokens=chunk_count)
                return


def _join_text(tokens: list[Token]) -> str:
    return "".join(token.text for token in tokens)
