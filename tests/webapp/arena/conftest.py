import secrets
from types import SimpleNamespace

import pytest

from webapp.arena import standings
from webapp.arena.actions import battles
from webapp.arena.models import Answer
from webapp.catalog.actions import register


@pytest.fixture(autouse=True)
def clear_standings_cache():
    standings._cache.clear()


@pytest.fixture
def models(db):
    """.oak and .elm are published; .sapling is an unpublished child of oak."""
    fields = {"location": "/nowhere", "info": {"chat_template": True}}
    oak, elm = (register(name, "causal", published=True, **fields) for name in ("oak-7b", "elm-3b"))
    return SimpleNamespace(oak=oak, elm=elm, sapling=register("sapling-dpo", "causal", parent=oak))


@pytest.fixture
def play(users, models):
    """play() is a battle whose turn has been answered with `texts`; play(battle) adds a turn to it."""

    def run(battle=None, prompt="Why?", texts=("First.", "Second."), statuses=("done", "done"), user=None, **options):
        user, key = user or users.user, secrets.token_hex()
        if battle:
            started = battles.add_follow_up(user, key, prompt, battle.pk, battle.turns.count())
        else:
            started = battles.start_battle(user, key, prompt, **options)
        for (answer, _), text, status in zip(started.work, texts, statuses, strict=True):
            Answer.objects.filter(pk=answer.pk).update(text=text, status=status, lease=None)
        run.requests = [request for _, request in started.work]
        return battles.get_user_battle(user, started.turn.battle_id)

    return run
