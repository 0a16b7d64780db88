"""Reading and comparing the JSON and the tool calls in a reply."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from inference.messages import ToolCall

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

NOT_JSON: Any = object()
_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL | re.IGNORECASE)


def parse_json(text: str) -> Any:
    """Return the value of `text`, which may be one fenced code block, or NOT_JSON."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=int)  # NaN is not JSON, and `int` rejects it.
    except (ValueError, RecursionError):
        return NOT_JSON


def parse_container(text: str) -> Any:
    """Return the object or array that is all of `text`, or NOT_JSON."""
    value = parse_json(text) if text.lstrip().startswith(("{", "[", "`")) else NOT_JSON
    return value if isinstance(value, dict | list) else NOT_JSON


def extract_container(text: str) -> tuple[Any, str]:
    """Return the one object or array inside `text`, and the prose around it. Several give NOT_JSON."""
    opening = re.search(r"[{\[]", text)
    if not opening:
        return NOT_JSON, text
    end = max(text.rfind("}"), text.rfind("]")) + 1
    return parse_container(text[opening.start() : end]), f"{text[: opening.start()]} {text[end:]}"


def is_same_value(actual: Any, expected: Any) -> bool:
    """Compare two JSON values. Key order does not matter, 1 equals 1.0, and true does not equal 1."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(is_same_value(actual[key], expected[key]) for key in actual)
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_same_value, actual, expected))
    return isinstance(actual, bool) == isinstance(expected, bool) and actual == expected


def list_functions(calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    """Return the name and arguments of each call, without its id."""
    return [{"name": call["function"]["name"], "arguments": call["function"]["arguments"]} for call in calls]


def read_functions(value: Any) -> list[dict[str, Any]]:
    """Return the tool calls that the JSON `value` spells, as `list_functions` gives them; empty if it spells none."""
    functions = []
    for entry in value if isinstance(value, list) else [value]:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not {"name", "arguments"} <= function.keys():
            return []
        arguments = function["arguments"]
        if isinstance(arguments, str):
            arguments = parse_json(arguments)
        functions.append({"name": function["name"], "arguments": arguments})
    return functions


def is_same_calls(actual: list[dict[str, Any]], expected: list[dict[str, Any]]) -> bool:
    """Compare two lists of functions. The calls of one turn are parallel, so their order does not matter."""
    unmatched = list(actual)
    for function in expected:
        index = next((index for index, other in enumerate(unmatched) if is_same_value(other, function)), None)
        if index is None:
            return False
        del unmatched[index]
    return not unmatched


def compile_schema(schema: Any) -> "Validator | None":
    """Return the validator of `schema`, or None if it is not a valid JSON schema."""
    return _compile_serialized(json.dumps(schema)) if isinstance(schema, dict) else None


@lru_cache(maxsize=256)
def _compile_serialized(serialized: str) -> "Validator | None":
    from jsonschema import Draft202012Validator, SchemaError  # It is slow to import.
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = json.loads(serialized)
    if not isinstance(schema.get("$schema", ""), str):
        return None
    dialect = validator_for(schema, default=Draft202012Validator)
    try:
        dialect.check_schema(schema)
    except (SchemaError, RecursionError):
        return None
    return dialect(schema, registry=Registry())  # An empty registry, so that no `$ref` is fetched.
