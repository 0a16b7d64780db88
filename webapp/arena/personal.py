from collections.abc import Iterator
from typing import Any

from webapp.accounts.models import User


def export(user: User) -> Iterator[dict[str, Any]]:
    """A blind battle that still awaits its vote keeps its secret here too."""
    for battle in user.battles.select_related("a", "b").prefetch_related("turns__answers").iterator(200):
        turns = [
            {
                "prompt": turn.prompt,
                "answers": [answer.text for answer in turn.answers.all()],
                "reasoning": [answer.visible_message.get("reasoning_content", "") for answer in turn.answers.all()],
                "tool_calls": [answer.tool_calls for answer in turn.answers.all()],
            }
            for turn in battle.turns.all()
        ]
        names = [battle.a.name, battle.b.name] if battle.revealed else None
        yield {"battle": battle.pk, "created": battle.created, "blind": battle.blind, "models": names, "turns": turns}
    for battle_id, a, b, choice, at in user.votes.values_list("battle", "a__name", "b__name", "choice", "created"):
        yield {"vote": choice, "battle": battle_id, "models": [a, b], "created": at}


def erase(user: User) -> None:
    while batch := list(user.battles.values_list("pk", flat=True)[:200]):
        user.battles.filter(pk__in=batch).delete()
