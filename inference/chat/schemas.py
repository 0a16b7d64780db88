"""What a tool's JSON schema says about an argument, for syntaxes that write the string "7" and the number 7 alike."""

from typing import Any

Schema = dict[str, Any]
PYTHON_TYPES = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": float,
    "string": str,
    "array": list,
    "object": dict,
}


def get_definitions(schema: Schema) -> Schema:
    """Return the keys of a tool's `parameters` that its references point into."""
    return {key: schema[key] for key in ("$defs", "definitions") if isinstance(schema.get(key), dict)}


def resolve_reference(schema: Schema, definitions: Schema) -> Schema:
    """Return `schema` with the definition that it refers to in place of its `$ref`."""
    name = str(schema.get("$ref", "")).rpartition("/")[2]
    target = next((group[name] for group in definitions.values() if name in group), None)
    if not isinstance(target, dict):
        return schema
    return target | {key: value for key, value in schema.items() if key != "$ref"}


def get_choices(schema: Schema) -> list[Any]:
    if isinstance(choices := schema.get("enum"), list) and choices:
        return choices
    return [schema["const"]] if "const" in schema else []


def collect_json_types(schema: Any, definitions: Schema) -> set[str]:
    """Return the types that `schema` allows through `type`, `enum`, `const`, alternatives and references."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        current = pending.pop()
        if not isinstance(current, dict) or id(current) in seen:
            continue
        seen.add(id(current))
        types |= _get_named_types(current)
        value_types = set(map(type, get_choices(current)))
        types |= {name for name, python_type in PYTHON_TYPES.items() if python_type in value_types}
        pending += _list_alternatives(current, ("anyOf", "oneOf", "allOf"))
        name = str(current.get("$ref", "")).rpartition("/")[2]
        pending += [group[name] for group in definitions.values() if name in group]
    return types


def is_written_as_text(schema: Schema) -> bool:
    """Whether the grammar writes a value of the resolved `schema` as bare text. Any other value is written as JSON."""
    choices = get_choices(schema)
    return (bool(choices) and all(isinstance(choice, str) for choice in choices)) or _has_string_type(schema)


def _has_string_type(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    alternatives = _list_alternatives(schema, ("anyOf", "oneOf"))
    return "string" in _get_named_types(schema) or any(map(_has_string_type, alternatives))


def _get_named_types(schema: Schema) -> set[str]:
    named = schema.get("type", [])
    return {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}


def _list_alternatives(schema: Schema, keywords: tuple[str, ...]) -> list[Any]:
    return [item for keyword in keywords if isinstance(schema.get(keyword), list) for item in schema[keyword]]
