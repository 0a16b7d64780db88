"""Filters that give a `<div class="markdown">`. The page must include "replies/_assets.html".

The renderer is imported on first use, since Django loads every tag library at start-up.
"""

from collections.abc import Sequence

from django import template
from django.utils.safestring import SafeString, mark_safe

from inference.messages import Message, Tool, extract_reasoning

register = template.Library()


@register.filter
def markdown(text: str) -> SafeString:
    return verbatim({"role": "user", "content": str(text)})


@register.filter
def structured(message: Message) -> SafeString:
    """A message of any role, with its reasoning folded and its tool calls or its tool result readable."""
    return verbatim(extract_reasoning(message))


@register.filter
def verbatim(message: Message) -> SafeString:
    """As `structured`, for a message whose content is known to be only the answer."""
    from webapp.replies.markdown.messages import render_message

    return _wrap_html(render_message(message))


@register.filter
def tool_definitions(tools: Sequence[Tool]) -> SafeString:
    from webapp.replies.markdown.messages import render_tools

    return _wrap_html(render_tools(tools)) if tools else mark_safe("")


def _wrap_html(html: str) -> SafeString:
    return mark_safe(f'<div class="markdown" dir="auto">{html}</div>')
