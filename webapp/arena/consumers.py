from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from channels.db import database_sync_to_async
from django.db.models import QuerySet

from inference.errors import Refused
from webapp.arena.actions import battles
from webapp.arena.models import Answer, Turn
from webapp.replies import writing
from webapp.replies.database import run_in_database_thread
from webapp.replies.rows import sanitize_text
from webapp.replies.sockets import ReplyConsumer, Request, get_integer

if TYPE_CHECKING:
    from inference.streams import Events


class ArenaConsumer(ReplyConsumer):
    model = Answer

    def get_visible_replies(self) -> QuerySet[Answer]:
        return Answer.objects.filter(turn__battle__user=self.scope["user"])

    async def should_show_reasoning(self, pk: int) -> bool:
        """As `Answer.visible_message`. A battle has no vote while an answer is being written."""
        return await run_in_database_thread(Answer.objects.filter(pk=pk, turn__battle__blind=False).exists)

    async def on_send(self, request: Request) -> dict[str, Any]:
        user, key, prompt, names = self.scope["user"], request.get("key"), request.get("prompt"), request.get("models")
        named = isinstance(names, list) and len(names) == 2 and all(isinstance(name, str) for name in names)
        if not (isinstance(key, str) and key.isalnum() and len(key) <= 64 and isinstance(prompt, str)) or (
            names is not None and not named
        ):
            raise Refused("That request is not valid. Reload the page.")
        if "battle" in request:
            action = partial(
                battles.add_follow_up, user, key, prompt, get_integer(request, "battle"), get_integer(request, "turns")
            )
        else:
            match = get_integer(request, "match") if "match" in request else None
            action = partial(battles.start_battle, user, key, prompt, names=names, match=match)
        # Not on the thread that saves replies: choosing a pair may mean working out the leaderboard.
        started, streams = await database_sync_to_async(_prepare, thread_sensitive=False)(action)
        for (answer, _), events in zip(started.work, streams, strict=True):
            writing.start(answer, events)
        return {"url": started.turn.battle.get_absolute_url()}


def _prepare(action: Callable[[], battles.StartedTurn]) -> tuple[battles.StartedTurn, list["Events"]]:
    from webapp.arena.lockstep import Lockstep
    from webapp.serving.generation import Generation

    started = action()
    sides = zip(battles.list_targets(started.turn.battle), started.work, strict=False)  # A repeat has no work.
    streams = [Generation(target, [request]).stream() for target, (_, request) in sides]
    if streams and started.turn.battle.blind:
        turn = Turn.objects.filter(pk=started.turn.pk)
        paced = Lockstep(streams, lambda cause: run_in_database_thread(lambda: turn.update(cause=sanitize_text(cause))))
        return started, [paced.stream_side(0), paced.stream_side(1)]
    return started, streams
