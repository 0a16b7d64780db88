"""Reading back a `chat.completion` object that `CompletionWriter` wrote."""

from typing import Any

from inference.messages import ToolCall
from inference.protocol import Completion, Finish
from inference.wire.chat import read_arguments
from inference.wire.replies import parse_tokens

_CONTENT_KEYS = {"id", "object", "created", "choices", "usage"}


def read_origin(completion: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that say which model answered."""
    return {key: value for key, value in completion.items() if key not in _CONTENT_KEYS}


def read_completions(completion: dict[str, Any]) -> list[Completion]:
    """Return each choice. Token counts are stored only as totals, which the first choice is given."""
    completions = [_read_choice(choice) for choice in completion["choices"]]
    completions[0].finish.prompt_tokens = completion["usage"]["prompt_tokens"]
    completions[0].finish.completion_tokens = completion["usage"]["completion_tokens"]
    return completions


def _read_choice(choice: dict[str, Any]) -> Completion:
    message = choice["message"]
    calls = [_read_call(call) for call in message.get("tool_calls", [])]
    finish = Finish(choice["index"], choice["finish_reason"], tool_calls=calls)
    tokens = parse_tokens(choice["logprobs"]) if choice["logprobs"] else []
    return Completion(message["content"] or "", tokens, finish, message.get("reasoning_content", ""))


def _read_call(call: Any) -> ToolCall:
    function = call["function"]
    return call | {"function": function | {"arguments": read_arguments(function["arguments"])}}
