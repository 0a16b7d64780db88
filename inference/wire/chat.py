"""Messages, tools and response formats in OpenAI's shapes, with the limits on each."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NotRequired

import orjson
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StrictBool, WrapValidator, with_config
from typing_extensions import TypedDict

from inference.messages import Message, ToolCall, assign_call_ids

MAX_TOOLS = 128
MAX_TOOLS_BYTES = 1_000_000
MAX_SCHEMA_BYTES = 100_000
MAX_SCHEMA_DEPTH = 64  # of JSON objects and arrays, so about half as many levels of `properties`
MAX_SCHEMA_PROPERTIES = 1000
MAX_REFERENCE_DEPTH = 1000  # the depths of all the different `$ref`s together


def _iter_objects(value: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object in a JSON value, with its depth. Refuses a value that is nested too deeply."""
    level = [value]
    for depth in range(1, MAX_SCHEMA_DEPTH + 1):
        yield from ((depth, node) for node in level if isinstance(node, dict))
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} levels deep")


def _check_depth(value: dict[str, Any]) -> dict[str, Any]:
    list(_iter_objects(value))
    return value


def _limit_bytes(limit: int) -> AfterValidator:
    def check(value: Any) -> Any:
        try:
            size = len(orjson.dumps(value))
        except orjson.JSONEncodeError as error:
            raise ValueError(f"it cannot be written as JSON ({error})") from None
        if size > limit:
            raise ValueError(f"it takes {size:,} bytes, and the limit is {limit:,}")
        return value

    return AfterValidator(check)


def _check_schema_complexity(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance recurses through properties and `$ref`s, and a stack overflow there would end the engine."""
    objects = list(_iter_objects(schema))
    lists = ((node.get("properties"), node.get("required")) for _, node in objects)
    properties = sum(max(len(names) if isinstance(names, dict | list) else 0 for names in both) for both in lists)
    if properties > MAX_SCHEMA_PROPERTIES:
        raise ValueError(f"it has {properties:,} properties, and the limit is {MAX_SCHEMA_PROPERTIES:,}")
    # A chain passes each reference once. Under an inner `$id`, equal references may have different targets.
    rebased = any("$id" in node or isinstance(node.get("id"), str) for _, node in objects[1:])
    depths = {id(node) if rebased else str(node["$ref"]): depth for depth, node in objects if "$ref" in node}
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        raise ValueError(f"its references can nest more than {MAX_REFERENCE_DEPTH:,} levels deep")
    return schema


BoundedJson = Annotated[dict[str, Any], _limit_bytes(MAX_SCHEMA_BYTES), AfterValidator(_check_depth)]
JsonSchema = Annotated[dict[str, Any], _limit_bytes(MAX_SCHEMA_BYTES), AfterValidator(_check_schema_complexity)]


def _drop_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


@with_config(ConfigDict(extra="ignore"))  # such as `return`, which transformers writes
class FunctionDefinition(TypedDict):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: NotRequired[str | None]
    parameters: NotRequired[JsonSchema | None]
    strict: NotRequired[StrictBool | None]


@with_config(ConfigDict(extra="ignore"))
class _ToolFields(TypedDict):
    type: Literal["function"]
    function: FunctionDefinition


def _validate_tool(tool: Any, check: Callable[[Any], Any]) -> Any:
    """Templates print a tool as JSON, so it keeps its keys and their order, as it does in training."""
    check(tool)
    return tool | {"function": _drop_nulls(tool["function"])}


WireTool = Annotated[_ToolFields, WrapValidator(_validate_tool)]
WireTools = Annotated[list[WireTool], Field(max_length=MAX_TOOLS), _limit_bytes(MAX_TOOLS_BYTES)]


class NamedSchema(TypedDict):
    name: NotRequired[str]
    description: NotRequired[str]
    schema: JsonSchema
    strict: NotRequired[bool]


class ObjectFormat(TypedDict):
    type: Literal["json_object"]


class SchemaFormat(TypedDict):
    type: Literal["json_schema"]
    json_schema: Annotated[NamedSchema, BeforeValidator(_drop_nulls)]


WireFormat = Annotated[ObjectFormat | SchemaFormat, Field(discriminator="type")]


def read_arguments(arguments: Any) -> Any:
    """A call's arguments, which OpenAI writes as a JSON string."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return orjson.loads(arguments.strip() or "{}")
    except orjson.JSONDecodeError:
        raise ValueError("it must be a JSON object in a string") from None


@with_config(ConfigDict(extra="ignore"))  # SDKs echo fields of their own, such as `parsed_arguments`
class WireFunctionCall(TypedDict):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(read_arguments), AfterValidator(_check_depth)]


@with_config(ConfigDict(extra="ignore"))
class WireToolCall(TypedDict):
    type: Literal["function"]
    function: WireFunctionCall
    id: NotRequired[str]
    extra_content: NotRequired[BoundedJson]


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    ):
        raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in content)


class _MessageFields(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_text_parts)]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Annotated[WireToolCall, BeforeValidator(_drop_nulls)]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


def _normalize_message(message: Any) -> Any:
    """Clients send a reply back as they got it, with `content: null`, empty `tool_calls` and so on."""
    if not isinstance(message, dict):
        return message
    fields = {key: value for key, value in message.items() if key == "content" or (value and key != "parsed")}
    if fields.get("role") != "tool":
        fields.pop("name", None)  # Chat templates do not read a speaker's name.
    if fields.get("role") == "developer":
        fields["role"] = "system"
    if fields.get("role") == "assistant":
        if "reasoning" in fields:  # vLLM's and Ollama's name
            fields.setdefault("reasoning_content", fields.pop("reasoning"))
        if fields.get("content") is None:
            fields["content"] = ""
    elif fields.keys() & {"tool_calls", "reasoning_content"}:
        raise ValueError("only an assistant's message can hold reasoning or tool calls")
    return fields


WireMessage = Annotated[_MessageFields, BeforeValidator(_normalize_message)]


def write_call(call: ToolCall) -> dict[str, Any]:
    function = call["function"]
    arguments = orjson.dumps(function["arguments"]).decode()
    return {**call, "function": {"name": function["name"], "arguments": arguments}}


def write_message(message: Message) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return dict(message)
    return {**message, "content": message["content"] or None, "tool_calls": [write_call(call) for call in calls]}


def write_messages(messages: list[Message]) -> list[dict[str, Any]]:
    return [write_message(message) for message in assign_call_ids(messages)]
