"""A conversation as plain text, for a judge or a report. Reasoning is left out: what is judged is the answer."""

from collections.abc import Sequence

from inference.messages import Message, format_answer


def format_transcript(context: Sequence[Message]) -> str:
    """A lone question as it stands, and a conversation with the role before each turn."""
    if len(context) == 1:
        return format_answer(context[0])
    return "\n\n".join(f"{turn['role']}: {format_answer(turn)}" for turn in context)
