"""What a record says and carries, for searching, filtering and comparing."""

from typing import Any

from inference.messages import format_answer
from training.records import Record, Response

# Keys of `meta` that Whetstone writes for its own use. An import keeps a column of such a name as NAME_column.
RESERVED_KEYS = frozenset(
    ("exchange", "rankings", "scores", "criteria", "follow_ups", "temperatures", "trailing_turns")
)


def get_answer_text(response: Response) -> str:
    """The text and the tool calls, without the reasoning."""
    return format_answer(response.message) if response.tool_calls or "</" in response.text else response.text


def get_full_text(record: Record) -> str:
    """Every turn and every answer on lines of their own, without the reasoning."""
    return "\n".join([*map(format_answer, record.context), *map(get_answer_text, record.responses)])


def get_criteria(record: Record) -> dict[str, Any]:
    """Each criterion's name, with one value for each response."""
    criteria = record.meta.get("criteria")
    return criteria if isinstance(criteria, dict) else {}


def get_columns(record: Record) -> dict[str, Any]:
    return {name: value for name, value in record.meta.items() if name not in RESERVED_KEYS}
