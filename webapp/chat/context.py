"""The turns that a model is given from a branch of a conversation."""

from inference.messages import Message as Turn
from inference.messages import make_assistant_message
from inference.passages import with_passages
from webapp.chat.models import Conversation, Message
from webapp.chat.tree import MessageTree

Role = Message.Role


def build_context(conversation: Conversation, last: int | None, tree: MessageTree | None = None) -> list[Turn]:
    """Return the branch that ends at the message `last`, with alternating roles and without reasoning.

    A question whose reply failed or was stopped before any text is left out, and so is a tool call without a result.
    """
    turns: list[Turn] = []
    if conversation.system_prompt:
        turns.append({"role": "system", "content": conversation.system_prompt})
    path = (tree or MessageTree(conversation.pk)).get_path(last)
    rows = list(Message.objects.filter(pk__in=path).order_by("pk").values_list("role", "text", "tool_calls"))
    next_roles = [role for role, _, _ in rows[1:]] + [""]
    for (role, text, tool_calls), next_role in zip(rows, next_roles, strict=False):
        previous_role = turns[-1]["role"] if turns else ""
        if role == Role.TOOL:
            turns.append({"role": "tool", "content": text})
        elif tool_calls and next_role == Role.TOOL:
            turns.append(make_assistant_message(text, tool_calls=tool_calls))
        elif not text.strip():
            if role == Role.ASSISTANT and previous_role == Role.USER and next_role == Role.USER:
                turns.pop()
        elif role == previous_role:
            turns[-1]["content"] += f"\n\n{text}"
        else:
            turns.append({"role": "user" if role == Role.USER else "assistant", "content": text})
    return turns


def build_reply_context(conversation: Conversation, reply: Message) -> list[Turn]:
    """Return the context of `reply`, with the passages that its model read."""
    turns = build_context(conversation, reply.parent_id)
    return with_passages(turns, reply.get_passages()) if reply.passages else turns
