"""The body of /v1/messages, and the chat completion request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from inference.protocol import Frozen, ReasoningEffort
from inference.wire.chat import JsonSchema, write_call
from inference.wire.errors import BadParameter
from inference.wire.translation import Lenient


def _wrap_text(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(Lenient):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[list[TextBlock], BeforeValidator(_wrap_text)]


class ThinkingBlock(Lenient):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextBlocks = Field([])
    is_error: bool | None = None


ContentBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class InputMessage(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], BeforeValidator(_wrap_text)]


class ToolDefinition(Lenient):
    type: Literal["custom"] | None = None  # Other types are tools that Anthropic's servers run.
    name: str
    description: str | None = None
    input_schema: JsonSchema
    strict: bool | None = None


class ToolChoice(Frozen):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Lenient):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Frozen):
    type: Literal["json_schema"]
    json_schema: JsonSchema = Field(alias="schema")


class OutputConfig(Frozen):
    format: OutputFormat | None = None
    effort: ReasoningEffort | None = None


class Metadata(Lenient):
    user_id: str | None = None


class CountTokensBody(Frozen):
    """The body of /v1/messages/count_tokens."""

    model: str
    messages: list[InputMessage] = Field(min_length=1, max_length=10_000)
    system: TextBlocks | None = None
    tools: list[ToolDefinition] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`
    # Accepted and unused:
    cache_control: Any = None
    context_management: Any = None

    def to_chat_body(self) -> dict[str, Any]:
        messages = [{"role": "system", "content": _join_text(self.system)}] if self.system else []
        for index, message in enumerate(self.messages):
            messages += _convert_message(message, f"messages.{index}")
        body: dict[str, Any] = {"model": self.model, "messages": messages}
        if messages[-1]["role"] == "assistant":
            body["continue_final_message"] = True
        if self.tools:
            body["tools"] = [_convert_tool(tool) for tool in self.tools]
        if self.tool_choice:
            body["tool_choice"] = _convert_tool_choice(self.tool_choice)
            body["parallel_tool_calls"] = not self.tool_choice.disable_parallel_tool_use
        if self.thinking and self.thinking.type != "adaptive":
            body["chat_template_kwargs"] = {"enable_thinking": self.thinking.type == "enabled"}
        config = self.output_config or OutputConfig()
        if config.effort:
            body["reasoning_effort"] = config.effort
        if output_format := config.format or self.output_format:
            json_schema = {"name": "output", "schema": output_format.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return body


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1, lt=2**31)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    metadata: Metadata | None = None
    store: bool = False  # not Anthropic's: stores the exchange as a chat completion
    service_tier: Any = None

    def to_chat_body(self) -> dict[str, Any]:
        shared_names = {"max_tokens", "temperature", "top_p", "top_k", "stream", "store"}
        body = super().to_chat_body() | self.model_dump(include=shared_names, exclude_defaults=True)
        if self.stop_sequences:
            body["stop"] = self.stop_sequences
        if self.metadata and self.metadata.user_id:
            body["user"] = self.metadata.user_id
        return body


def _join_text(blocks: list[Any]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, TextBlock))


def _convert_message(message: InputMessage, parameter: str) -> list[dict[str, Any]]:
    """Return the chat messages for `message`. Each tool result in a user's turn becomes a message of its own."""
    allowed = (ThinkingBlock, ToolUseBlock) if message.role == "assistant" else (ToolResultBlock,)
    for block in message.content:
        if not isinstance(block, (TextBlock, *allowed)):
            raise BadParameter(parameter, f"'{parameter}' has the role {message.role}, which takes no {block.type}.")
    text = _join_text(message.content)
    if message.role == "assistant":
        reasoning = "\n".join(block.thinking for block in message.content if isinstance(block, ThinkingBlock))
        calls = [_convert_call(block) for block in message.content if isinstance(block, ToolUseBlock)]
        optional = {"reasoning_content": reasoning, "tool_calls": calls}
        return [{"role": "assistant", "content": text} | {key: value for key, value in optional.items() if value}]
    results = [_convert_result(block) for block in message.content if isinstance(block, ToolResultBlock)]
    if results and not text:
        return results
    return [*results, {"role": message.role, "content": text}]


def _convert_call(block: ToolUseBlock) -> dict[str, Any]:
    return write_call({"type": "function", "id": block.id, "function": {"name": block.name, "arguments": block.input}})


def _convert_result(block: ToolResultBlock) -> dict[str, Any]:
    prefix = "Error: " if block.is_error else ""  # Chat templates have no flag for a failed call.
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": prefix + _join_text(block.content)}


def _convert_tool(tool: ToolDefinition) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    fields["strict"] = tool.strict or None
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def _convert_tool_choice(choice: ToolChoice) -> Any:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type
