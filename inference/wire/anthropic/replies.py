"""A reply as Anthropic's message object and as its stream of events."""

from collections.abc import Callable, Iterator

from inference.errors import Refused
from inference.protocol import Completion, Finish
from inference.wire.anthropic.errors import build_error
from inference.wire.blocks import Block, BlockWriter, Payload, split_blocks

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_SHAPES = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, message_id: str, describe_origin: Callable[[], Payload]) -> None:
        super().__init__(describe_origin)
        self.message_id = message_id

    def build_response(self, completion: Completion) -> Payload:
        content = [_build_content_block(block) for block in split_blocks(completion.message)]
        stop_reason = _STOP_REASONS[completion.finish.reason]
        return self._build_message(content, stop_reason, _build_usage(completion.finish))

    def iter_opening(self) -> Iterator[Payload]:
        """Token counts are known only at the end, so the `message_delta` event carries both."""
        message = self._build_message([], None, {"input_tokens": 0, "output_tokens": 0})
        yield {"type": "message_start", "message": message}

    def iter_block_start(self, block: Block) -> Iterator[Payload]:
        content_block = _build_content_block(block)
        if block.call:
            content_block["input"] = {}
        yield {"type": "content_block_start", "index": block.index, "content_block": content_block}

    def iter_block_delta(self, block: Block, text: str) -> Iterator[Payload]:
        delta_type, key = _DELTA_SHAPES[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, key: text}}

    def iter_block_stop(self, block: Block) -> Iterator[Payload]:
        yield {"type": "content_block_stop", "index": block.index}

    def iter_closing(self, finish: Finish) -> Iterator[Payload]:
        delta = {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": _build_usage(finish)}
        yield {"type": "message_stop"}

    def iter_failure(self, error: Refused) -> Iterator[Payload]:
        yield build_error(str(error), error.status)

    def _build_message(self, content: list[Payload], stop_reason: str | None, usage: Payload) -> Payload:
        return {
            "id": self.message_id,
            "type": "message",
            "role": "assistant",
            **self.describe_origin(),
            "content": content,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": usage,
        }


def _build_content_block(block: Block) -> Payload:
    if block.call:
        function = block.call["function"]
        return {"type": "tool_use", "id": block.call["id"], "name": function["name"], "input": function["arguments"]}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _build_usage(finish: Finish) -> Payload:
    return {"input_tokens": finish.prompt_tokens, "output_tokens": finish.completion_tokens}
