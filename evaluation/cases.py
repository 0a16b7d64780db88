"""What a test case asks besides its messages and tools, from stored traffic or from a file's columns."""

from dataclasses import replace
from typing import Any

from evaluation.scoring.expected import decode_cell, get_column, get_schema
from inference.messages import prepend_system_prompt
from training.records import Record


def apply_system_column(record: Record) -> Record:
    """Return `record` with the system prompt of its `system` column, which some imports only keep in `meta`."""
    system_prompt = get_column(record, "system", "system_prompt")
    if not isinstance(system_prompt, str):
        return record
    return replace(record, context=prepend_system_prompt(record.context, system_prompt))


def get_request_options(record: Record) -> dict[str, Any]:
    """Return the case's `response_format`, `tool_choice` and sampling values, as far as it has them."""
    stored = record.meta.get("request")
    options = dict(stored) if isinstance(stored, dict) else {}
    for name in "response_format", "tool_choice":
        if (value := decode_cell(get_column(record, name))) is not None:
            options[name] = value
    if options.get("response_format") == {"type": "text"}:  # OpenAI's name for no constraint
        del options["response_format"]
    elif "response_format" not in options and isinstance(schema := get_schema(record), dict):
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return options
