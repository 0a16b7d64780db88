"""A reply as a sequence of typed blocks, which is how the Responses API and Anthropic's Messages API present it."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from inference.errors import Refused
from inference.messages import Message, ToolCall
from inference.protocol import Delta, Event, Finish

BlockKind = Literal["reasoning", "text", "tool_call"]
Payload = dict[str, Any]


@dataclass
class Block:
    """`text` is the content so far. That of a tool call is its arguments as JSON."""

    index: int
    kind: BlockKind
    text: str = ""
    call: ToolCall | None = None


def split_blocks(message: Message) -> list[Block]:
    """Return the blocks of a complete assistant message. An empty message has one empty text block."""
    blocks: list[Block] = []
    calls = message.get("tool_calls", [])
    if reasoning := message.get("reasoning_content"):
        blocks.append(Block(len(blocks), "reasoning", reasoning))
    if message["content"] or not (blocks or calls):
        blocks.append(Block(len(blocks), "text", message["content"]))
    for call in calls:
        blocks.append(Block(len(blocks), "tool_call", _encode_arguments(call), call))
    return blocks


def _encode_arguments(call: ToolCall) -> str:
    return orjson.dumps(call["function"]["arguments"]).decode()


class BlockWriter:
    """Streams one sample as named server-sent events. A subclass gives the payloads of its protocol.

    `describe_origin` returns the fields that say which model answered, which are final from the first event on.
    """

    def __init__(self, describe_origin: Callable[[], Payload]) -> None:
        self.describe_origin = describe_origin
        self.blocks: list[Block] = []

    def iter_opening(self) -> Iterator[Payload]:
        raise NotImplementedError

    def iter_block_start(self, block: Block) -> Iterator[Payload]:
        raise NotImplementedError

    def iter_block_delta(self, block: Block, text: str) -> Iterator[Payload]:
        raise NotImplementedError

    def iter_block_stop(self, block: Block) -> Iterator[Payload]:
        raise NotImplementedError

    def iter_closing(self, finish: Finish) -> Iterator[Payload]:
        raise NotImplementedError

    def iter_failure(self, error: Refused) -> Iterator[Payload]:
        raise NotImplementedError

    def encode_payloads(self, payloads: Iterator[Payload]) -> bytes:
        return b"".join(b"event: %b\ndata: %b\n\n" % (item["type"].encode(), orjson.dumps(item)) for item in payloads)

    def encode_error(self, error: Refused) -> bytes:
        return self.encode_payloads(self.iter_failure(error))

    async def stream(self, events: AsyncGenerator[Event, None]) -> AsyncGenerator[bytes, None]:
        """Yield frames. The closing ones wait until `events` ends, by which time a stored reply can be retrieved."""
        finish, is_open = None, False
        try:
            async with aclosing(events):
                async for event in events:
                    if not is_open:
                        is_open = True
                        yield self.encode_payloads(self.iter_opening())
                    if isinstance(event, Finish):
                        finish = event
                    if frames := self.encode_payloads(self._iter_event(event)):
                        yield frames
        except Refused as error:
            yield self.encode_error(error)
            return
        assert finish is not None, "A stream of events ends with a Finish."
        yield self.encode_payloads(self.iter_closing(finish))

    def _iter_event(self, event: Event) -> Iterator[Payload]:
        if isinstance(event, Delta):
            if event.reasoning:
                yield from self._append("reasoning", event.reasoning)
            if event.text:
                yield from self._append("text", event.text)
            return
        for call in event.tool_calls:
            yield from self._append("tool_call", _encode_arguments(call), call)
        if not self.blocks:
            yield from self._append("text", "")
        yield from self.iter_block_stop(self.blocks[-1])

    def _append(self, kind: BlockKind, text: str, call: ToolCall | None = None) -> Iterator[Payload]:
        if call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.iter_block_stop(self.blocks[-1])
            self.blocks.append(Block(len(self.blocks), kind, call=call))
            yield from self.iter_block_start(self.blocks[-1])
        if text:
            self.blocks[-1].text += text
            yield from self.iter_block_delta(self.blocks[-1], text)
