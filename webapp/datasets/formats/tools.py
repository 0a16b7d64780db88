"""Tool calls and tool definitions, in the spellings of OpenAI, Anthropic, LangChain and Llama."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from inference.messages import Tool, ToolCall
from training.records import Record
from webapp.datasets.formats.base import BadRowError, Fields, format_value
from webapp.datasets.formats.values import decode_cell, is_blank, parse_optional_text, to_plain_json

ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")
CALL_KEYS = frozenset(("type", "id", "function", "name", *ARGUMENT_KEYS))


def parse_tool_calls(value: Any, what: str) -> list[ToolCall]:
    """Parse one call or a list, with or without OpenAI's `function` wrapper. Any of it may be JSON text."""
    return [_parse_call(item, what) for item in _list_items(value)]


def iter_unused_call_keys(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each key that `parse_tool_calls` does not read, with its value."""
    for item in _list_items(value):
        if isinstance(item, dict):
            fields = item | item["function"] if isinstance(item.get("function"), dict) else item
            yield from ((key, fields[key]) for key in fields if key not in CALL_KEYS and not is_blank(fields[key]))


def _list_items(value: Any) -> list[Any]:
    value = decode_cell(value)
    return value if isinstance(value, list) else [value]


def _parse_call(item: Any, what: str) -> ToolCall:
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise BadRowError(f"{what} holds {format_value(item)}, not a tool call with a name")
    stated = [function[key] for key in ARGUMENT_KEYS if function.get(key)]
    if not stated:
        for key, value in iter_unused_call_keys(item):
            if isinstance(decode_cell(value), dict):
                raise BadRowError(f"the call of {name} in {what} has no arguments; if {key} holds them, rename it")
    arguments = decode_cell(stated[0]) if stated else {}
    if not isinstance(arguments, dict):
        raise BadRowError(f"the arguments of {name} in {what} are {format_value(arguments)}, not a JSON object")
    call: ToolCall = {"type": "function", "function": {"name": name, "arguments": to_plain_json(arguments)}}
    if call_id := parse_optional_text(item.get("id"), "a tool call's id"):
        call["id"] = call_id
    return call


def parse_tool_definitions(value: Any) -> list[Tool]:
    """Return the tools in OpenAI's form, or none if `value` is no list of functions: `tools` may mean hand tools."""
    value = decode_cell(value)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return []
    functions = [item.get("function") or {key: item[key] for key in item if key != "type"} for item in value]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        return []
    return [{"type": "function", "function": _normalize_function(to_plain_json(function))} for function in functions]


def _normalize_function(function: Fields) -> Fields:
    if "input_schema" in function and "parameters" not in function:  # Anthropic's name for them
        function["parameters"] = function.pop("input_schema")
    if properties := _get_properties(function):  # A null is no schema. Arrow pads one tool with the others' keys.
        function["parameters"]["properties"] = {key: item for key, item in properties.items() if item is not None}
    return function


def _get_properties(function: Fields) -> Fields:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return properties if isinstance(properties, dict) else {}


def attach_tools(record: Record, tools: list[Tool]) -> Record:
    """Return `record` with `tools`, and without null arguments that the called tool does not declare.

    Those are Arrow's padding, which `datasets` also writes into JSON Lines.
    """
    declared = {tool["function"]["name"]: _get_properties(tool["function"]) for tool in tools}
    context_calls = (call for turn in record.context for call in turn.get("tool_calls", ()))
    for call in (*context_calls, *(call for response in record.responses for call in response.tool_calls)):
        function = call["function"]
        if (properties := declared.get(function["name"])) is not None:
            arguments = function["arguments"].items()
            function["arguments"] = {key: value for key, value in arguments if value is not None or key in properties}
    return replace(record, tools=tools)
