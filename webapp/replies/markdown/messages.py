"""A structured message as HTML: its reasoning folded, then its text, then its tool calls."""

import json
from collections.abc import Sequence
from html import escape
from typing import Any

from inference.messages import Message, Tool, ToolCall
from inference.passages import Passage, split_passages
from webapp.replies.markdown import code
from webapp.replies.markdown.render import render

DETAILS_TEMPLATE = '<details class="reasoning"><summary>{}</summary><div>{}</div></details>'


def render_message(message: Message) -> str:
    if message["role"] == "tool":
        name = message.get("name", "")
        return _render_tool_box("Result of" if name else "Tool result", name, _render_result(message["content"]))
    if message["role"] == "user":
        passages, text = split_passages(message["content"])
        return _render_passages(passages) + render(text)
    reasoning = message.get("reasoning_content", "")
    reasoning_html = DETAILS_TEMPLATE.format("Reasoning", render(reasoning)) if reasoning.strip() else ""
    return reasoning_html + render(message["content"]) + render_tool_calls(message.get("tool_calls", ()))


def _render_passages(passages: Sequence[Passage]) -> str:
    """Return the passages that a user message carries, each folded under its source."""
    return "".join(
        DETAILS_TEMPLATE.format(f"Source: {escape(passage.source)}", render(passage.text)) for passage in passages
    )


def render_tool_calls(calls: Sequence[ToolCall]) -> str:
    functions = (call["function"] for call in calls)
    return "".join(
        _render_tool_box("Calls", function["name"], _render_fields(function["arguments"])) for function in functions
    )


def render_tools(tools: Sequence[Tool]) -> str:
    """The definitions of the tools on offer, folded."""
    functions = [tool.get("function", tool) for tool in tools]
    boxes = "".join(
        _render_tool_box(
            "Tool",
            str(function.get("name", "")),
            _render_fields({key: function[key] for key in function if key != "name"}),
        )
        for function in functions
    )
    return DETAILS_TEMPLATE.format(f"{len(tools)} tool{'s' * (len(tools) != 1)} on offer", boxes)


def _render_tool_box(verb: str, name: str, body: str) -> str:
    heading = f"{verb} <code>{escape(name)}</code>" if name else verb
    return f'<div class="tool-box"><div class="tool-name">{heading}</div>{body}</div>'


def _render_result(text: str) -> str:
    try:
        return _render_fields(json.loads(text))
    except (ValueError, RecursionError):
        return _render_value(text)


def _render_fields(value: Any) -> str:
    """A JSON object as a list of names and values."""
    if not isinstance(value, dict):
        return _render_value(value)
    rows = "".join(f"<dt>{escape(name)}</dt><dd>{_render_value(inner)}</dd>" for name, inner in value.items())
    return rows and f"<dl>{rows}</dl>"


def _render_value(value: Any) -> str:
    if isinstance(value, str):
        return f"<p>{escape(value)}</p>"
    return f"<p><code>{code.render_lines(json.dumps(value, ensure_ascii=False), 'json')}</code></p>"
