"""A reply as the Responses API's response object and as its stream of events."""

import itertools
from collections.abc import Callable, Iterator

from inference.errors import Refused
from inference.protocol import Completion, Finish
from inference.wire import errors
from inference.wire.blocks import Block, BlockWriter, Payload, split_blocks

_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}
_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "text": "response.output_text"}


class ResponseWriter(BlockWriter):
    """`settings` are the request's parameters, which the response repeats."""

    def __init__(
        self, response_id: str, created_at: int, settings: Payload, describe_origin: Callable[[], Payload]
    ) -> None:
        super().__init__(describe_origin)
        self.response_id = response_id
        self.created_at = created_at
        self.settings = settings
        self._sequence_numbers = itertools.count()

    def build_response(self, completion: Completion) -> Payload:
        return self._build_final_object(split_blocks(completion.message), completion.finish)

    def encode_payloads(self, payloads: Iterator[Payload]) -> bytes:
        return super().encode_payloads(item | {"sequence_number": next(self._sequence_numbers)} for item in payloads)

    def iter_opening(self) -> Iterator[Payload]:
        response = self._build_object("in_progress", [])
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def iter_block_start(self, block: Block) -> Iterator[Payload]:
        item = self._build_item(block) | {"status": "in_progress"}
        if not block.call:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield {"type": "response.content_part.added", **self._locate(block), "part": _build_part(block)}

    def iter_block_delta(self, block: Block, text: str) -> Iterator[Payload]:
        if block.call:
            yield {"type": "response.function_call_arguments.delta", **self._locate(block), "delta": text}
        else:
            yield {"type": f"{_TEXT_EVENTS[block.kind]}.delta", **self._locate(block), "delta": text, "logprobs": []}

    def iter_block_stop(self, block: Block) -> Iterator[Payload]:
        location = self._locate(block)
        if block.call:
            fields = {"name": block.call["function"]["name"], "arguments": block.text}
            yield {"type": "response.function_call_arguments.done", **location, **fields}
        else:
            yield {"type": f"{_TEXT_EVENTS[block.kind]}.done", **location, "text": block.text, "logprobs": []}
            yield {"type": "response.content_part.done", **location, "part": _build_part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._build_item(block)}

    def iter_closing(self, finish: Finish) -> Iterator[Payload]:
        response = self._build_final_object(self.blocks, finish)
        yield {"type": f"response.{response['status']}", "response": response}

    def iter_failure(self, error: Refused) -> Iterator[Payload]:
        """The specification puts an error's fields at the top level, and OpenAI's SDKs raise only on `error`."""
        body = errors.write(error)
        yield body["error"] | body | {"type": "error"}
        response = self._build_object("failed", self.blocks)
        response["error"] = {"code": "server_error", "message": str(error)}
        yield {"type": "response.failed", "response": response}

    def _build_final_object(self, blocks: list[Block], finish: Finish) -> Payload:
        response = self._build_object("completed" if finish.complete else "incomplete", blocks)
        if not finish.complete:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": finish.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": finish.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": finish.prompt_tokens + finish.completion_tokens,
        }
        return response

    def _build_object(self, status: str, blocks: list[Block]) -> Payload:
        return {
            "id": self.response_id,
            "object": "response",
            "created_at": self.created_at,
            "status": status,
            **self.describe_origin(),
            **self.settings,
            "output": [self._build_item(block) for block in blocks],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _build_item(self, block: Block) -> Payload:
        item = {"id": self._get_item_id(block), "status": "completed"}
        if block.call:
            name, call_id = block.call["function"]["name"], block.call["id"]
            return {"type": "function_call", **item, "call_id": call_id, "name": name, "arguments": block.text}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_build_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_build_part(block)]}

    def _get_item_id(self, block: Block) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self.response_id.removeprefix('resp_')}_{block.index}"

    def _locate(self, block: Block) -> Payload:
        """Return the fields by which an event refers to `block`."""
        location = {"item_id": self._get_item_id(block), "output_index": block.index}
        return location if block.call else location | {"content_index": 0}


def _build_part(block: Block) -> Payload:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
