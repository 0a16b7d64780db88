"""What the criteria that apply to a prompt say about its tools. A text check refers to a tool by naming it."""

from collections.abc import Sequence

from evaluation.rubrics.schema import Criterion
from inference.messages import Message, Tool
from training.records import Record


def find_required_tool(record: Record, criteria: Sequence[Criterion]) -> str:
    """Return the name of a tool that `criteria` require a call to, or ""."""
    names = (tool["function"]["name"] for tool in record.tools)
    return next((name for name in names if _is_named(name, criteria, is_required=True)), "")


def list_allowed_tools(record: Record, criteria: Sequence[Criterion]) -> list[Tool]:
    return [tool for tool in record.tools if not _is_named(tool["function"]["name"], criteria, is_required=False)]


def has_unknown_call(record: Record, reply: Message) -> bool:
    names = {tool["function"]["name"] for tool in record.tools}
    return any(call["function"]["name"] not in names for call in reply.get("tool_calls", ()))


def _is_named(name: str, criteria: Sequence[Criterion], is_required: bool) -> bool:
    return any(
        name in (criterion.contains or criterion.not_contains or criterion.regex or "")
        for criterion in criteria
        if (criterion.expect != bool(criterion.not_contains)) == is_required
    )
