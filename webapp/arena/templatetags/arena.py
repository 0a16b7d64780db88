from django import template
from django.urls import reverse

from webapp.arena.models import Battle
from webapp.replies.rows import Status

register = template.Library()


@register.simple_tag
def next_battle(battle: Battle, **query: object) -> str:
    """Where to start another battle of the same kind."""
    if not battle.blind:
        query |= {"mode": "named", "a": battle.a.name, "b": battle.b.name}
    elif battle.match_id:
        query["match"] = battle.match_id
    return reverse("arena:arena", query={name: str(value) for name, value in query.items()})


@register.filter
def causes(battle: Battle) -> str:
    """Why the last turn failed, as far as may be told yet."""
    turn = battle.history[-1]
    if Status.INTERRUPTED in turn.statuses:
        return "The server stopped while they were being written."
    if not battle.revealed:
        return "Show the names to see why." if turn.cause and battle.failure_reason else ""
    return turn.cause or " ".join(dict.fromkeys(answer.error for answer in turn.answers.all() if answer.error))
