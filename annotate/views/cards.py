"""A task as the ranking page gets it. It names no model, and does not tell gold tasks from others."""

import json
from collections.abc import Sequence
from typing import Any

from annotate.answers import SubmittedRanking
from annotate.content import anonymize_content
from annotate.models import Assignment, Project, Task
from inference.messages import ToolCall, extract_reasoning
from webapp.accounts.models import User
from webapp.replies.templatetags.markdown import structured, tool_definitions


def format_tool_calls(calls: Sequence[ToolCall]) -> str:
    """As an annotator edits them."""
    return json.dumps([call["function"] for call in calls], indent=2, ensure_ascii=False) if calls else ""


def _render_message(message: Any) -> dict[str, str]:
    message = extract_reasoning(message)
    parts = {"text": message["content"], "calls": format_tool_calls(message.get("tool_calls", ()))}
    return {"role": message["role"], "html": structured(message), **parts}


def build_card(project: Project, task: Task, order: Sequence[int], answer: dict[str, Any] | None) -> dict[str, Any]:
    seen = anonymize_content(task.content, order)
    ranking = SubmittedRanking.load(answer).to_display_order(order) if answer else None
    return {
        "tools": tool_definitions(seen["tools"]),
        "context": [_render_message(turn) for turn in seen["context"]],
        "responses": [
            {"complete": response["complete"], **_render_message(response)} for response in seen["responses"]
        ],
        "criteria": project.criteria,
        "note": task.exchange.comment if task.exchange else "",
        "answer": ranking and ranking.dump() | {"rewrite_calls": format_tool_calls(ranking.rewrite_calls)},
    }


def build_assignment_card(project: Project, assignment: Assignment) -> dict[str, Any]:
    task_card = build_card(project, assignment.task, assignment.order, assignment.answer)
    return task_card | {"id": assignment.pk, "draft": assignment.draft, "revision": assignment.revision}


def format_storage_prefix(project: Project, user: User) -> str:
    """Where a browser keeps unsent work. The time keeps it from a project of another home at the same address."""
    return f"annotate:{project.created.timestamp()}:{user.pk}"
