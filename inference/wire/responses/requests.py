"""The body of /v1/responses, and the chat completion request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from inference.protocol import Frozen, ReasoningEffort
from inference.wire.chat import JsonSchema
from inference.wire.translation import Lenient

ChatMessage = dict[str, Any]


def _wrap_text(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


class TextPart(Lenient):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


TextParts = Annotated[list[TextPart], BeforeValidator(_wrap_text)]


class MessageItem(Lenient):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: TextParts


class ReasoningItem(Lenient):
    type: Literal["reasoning"]
    content: TextParts | None = None
    summary: TextParts = Field([])


class FunctionCallItem(Lenient):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutputItem(Lenient):
    type: Literal["function_call_output"]
    call_id: str
    output: TextParts


def _normalize_input(value: Any) -> Any:
    """A string is one user message, and an item with no type is a message."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


InputItem = Annotated[MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem, Field(discriminator="type")]


class FunctionTool(Lenient):
    type: Literal["function"]  # Other types are tools that OpenAI's servers run.
    name: str
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = None


class NamedFunction(Frozen):
    type: Literal["function"]
    name: str


class TextFormat(Frozen):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    json_schema: JsonSchema | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Lenient):
    format: TextFormat = Field(default_factory=lambda: TextFormat.model_validate({}))


class ReasoningOptions(Lenient):
    effort: ReasoningEffort | None = None


# Parameters that cannot change an answer here.
_IGNORED = {
    *("include", "service_tier", "safety_identifier", "stream_options", "max_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_UNSUPPORTED_DEFAULTS = {"background": False, "top_logprobs": 0}


class ResponsesBody(Frozen):
    model: str
    input: Annotated[list[InputItem], BeforeValidator(_normalize_input)] = Field([], max_length=10_000)
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    temperature: float | None = None
    top_p: float | None = None
    tools: list[FunctionTool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    store: bool = False
    metadata: dict[str, str] = Field({})
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_parameters(cls, parameters: Any) -> Any:
        if not isinstance(parameters, dict):
            return parameters
        return {
            name: value
            for name, value in parameters.items()
            if name not in _IGNORED and value not in (None, _UNSUPPORTED_DEFAULTS.get(name))
        }

    def describe_settings(self) -> dict[str, Any]:
        """Return the parameters that a response object repeats."""
        settings = self.model_dump(exclude={"model", "input", "stream", "text"})
        return settings | {"text": self.text.model_dump(by_alias=True, exclude_none=True)}

    def convert_input(self) -> list[ChatMessage]:
        """Return `input` as chat messages. The reasoning, text and calls of one turn are joined into one message."""
        messages: list[ChatMessage] = []
        for item in self.input:
            if isinstance(item, FunctionOutputItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _join_text(item.output)})
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": _join_text(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                _add_to_turn(messages[-1], item)
        return messages

    def to_chat_body(self, conversation: list[ChatMessage]) -> dict[str, Any]:
        """`conversation` is the previous response's messages, if any, followed by `convert_input()`."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        shared_names = {"model", "temperature", "top_p", "parallel_tool_calls", "stream", "store", "metadata", "user"}
        optional = {
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "tools": [_convert_tool(tool) for tool in self.tools],
            "tool_choice": _convert_tool_choice(self.tool_choice),
            "response_format": _convert_format(self.text.format),
        }
        body = self.model_dump(include=shared_names, exclude_defaults=True) | {"messages": system + conversation}
        return body | {name: value for name, value in optional.items() if value}


def _join_text(parts: list[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def _add_to_turn(turn: ChatMessage, item: MessageItem | ReasoningItem | FunctionCallItem) -> None:
    if isinstance(item, FunctionCallItem):
        call = {"type": "function", "id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        turn.setdefault("tool_calls", []).append(call)
        return
    if isinstance(item, ReasoningItem):
        key, text = "reasoning_content", _join_text(item.content or item.summary)
    else:
        key, text = "content", _join_text(item.content)
    turn[key] = "\n".join(filter(None, [turn.get(key), text]))


def _convert_tool(tool: FunctionTool) -> dict[str, Any]:
    """Templates print every key of a tool, so `strict` is left out where it asks for nothing."""
    excluded = {"type"} if tool.strict else {"type", "strict"}
    return {"type": "function", "function": tool.model_dump(exclude=excluded, exclude_none=True)}


def _convert_tool_choice(choice: str | NamedFunction) -> Any:
    if isinstance(choice, NamedFunction):
        return {"type": "function", "function": {"name": choice.name}}
    return None if choice == "auto" else choice


def _convert_format(text_format: TextFormat) -> dict[str, Any] | None:
    if text_format.type == "json_schema":
        json_schema = text_format.model_dump(by_alias=True, exclude={"type"}, exclude_none=True)
        return {"type": "json_schema", "json_schema": json_schema}
    return None if text_format.type == "text" else {"type": text_format.type}
