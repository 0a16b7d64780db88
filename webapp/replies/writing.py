"""Writing replies. Text gathers in memory, and one transaction saves all of this process's replies together."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any

from django.db import connection, transaction

from inference.errors import Refused
from webapp.replies import notifications
from webapp.replies.database import run_in_database_thread
from webapp.replies.rows import LEASE_SECONDS, Reply, Status, sanitize_text
from webapp.runtime.outages import describe_outage

if TYPE_CHECKING:
    from inference.streams import Events

logger = logging.getLogger(__name__)
SAVE_SECONDS = 0.5  # the most that a crash loses
MAX_REPLY_CHARACTERS = 1_000_000  # for another server that ignores the token limit
SERVER_ERROR_MESSAGE = "Something went wrong on the server. Its log has the details."


class LiveReply:
    """A reply that this process is writing."""

    def __init__(self, row: Reply, events: "Events") -> None:
        self.model, self.pk, self.writer = type(row), row.pk, row.writer
        self.text, self.reasoning = row.text, row.reasoning
        self.ending: dict[str, Any] | None = None  # the row's last fields, once they are known
        self.changed = asyncio.Event()
        self.saved = asyncio.Event()  # it has ended, and the row says so
        self._fields: dict[str, Any] = {"status": Status.STOPPED, "completion_tokens": 0}
        self._first = self._last = 0.0
        self._reading = notifications.start_background_task(self._read(events))
        self._reading.add_done_callback(self._finalize)
        notifications.subscribe(_format_topic(self.model, self.pk), self.stop)

    @property
    def texts(self) -> dict[str, Any]:
        return {"text": self.text, "reasoning": self.reasoning}

    @property
    def size(self) -> int:
        return len(self.text) + len(self.reasoning)

    def stop(self) -> None:
        if not self._reading.cancelling():  # a second cancellation would interrupt closing the stream
            self._reading.cancel()

    async def _read(self, events: "Events") -> None:
        from inference.protocol import Delta

        fields = self._fields
        try:
            async with aclosing(events):
                async for event in events:
                    if not isinstance(event, Delta):
                        fields["status"] = Status.DONE if event.complete else Status.LENGTH
                        fields["completion_tokens"] = event.completion_tokens or fields["completion_tokens"]
                        fields |= {"prompt_tokens": event.prompt_tokens, "dropped_messages": event.dropped_messages}
                        fields["tool_calls"] = event.tool_calls
                        continue
                    self.text += sanitize_text(event.text)
                    self.reasoning += sanitize_text(event.reasoning)
                    self._last = time.monotonic()
                    self._first = self._first or self._last
                    fields["completion_tokens"] += 1
                    self.changed.set()
                    if self.size > MAX_REPLY_CHARACTERS:
                        fields["status"] = Status.LENGTH
                        return
        except Refused as error:
            fields |= {"status": Status.FAILED, "error": sanitize_text(str(error))}
        except Exception:
            logger.exception("A reply failed.")
            fields |= {"status": Status.FAILED, "error": SERVER_ERROR_MESSAGE}

    def _finalize(self, reading: asyncio.Task[None]) -> None:
        seconds, tokens = self._last - self._first, self._fields["completion_tokens"]
        speed = (tokens - 1) / seconds if seconds > 0.05 else None
        self.ending = self._fields | self.texts | {"lease": None, "tokens_per_second": speed}
        notifications.unsubscribe(_format_topic(self.model, self.pk), self.stop)
        _saver.flush_requested.set()


def start(row: Reply, events: "Events") -> LiveReply:
    """Add one sample's `events` to a committed row that holds `leased()`. Call it on the event loop."""
    reply = LiveReply(row, events)
    _saver.add(reply)
    return reply


def find(model: type[Reply], pk: int) -> LiveReply | None:
    return _saver.latest.get((model, pk))


async def stop(model: type[Reply], pk: int) -> None:
    """End a reply, whichever process writes it. Should the notice be lost, the writer's next save reads the flag."""
    notifications.notify(_format_topic(model, pk))
    await run_in_database_thread(
        lambda: model._default_manager.filter(pk=pk, status=Status.WRITING).update(stop_requested=True)
    )


async def save_now(replies: list[LiveReply]) -> None:
    """Save the text so far, without waiting for the next periodic save."""
    await run_in_database_thread(_save_with_fallback, replies, [])


def _format_topic(model: type[Reply], pk: int) -> str:
    return f"stop {model._meta.label} {pk}"


class _Saver:
    def __init__(self) -> None:
        self.unsaved: set[LiveReply] = set()
        self.latest: dict[tuple[type[Reply], int], LiveReply] = {}
        self.flush_requested = asyncio.Event()
        self.task: asyncio.Task[None] | None = None

    def add(self, reply: LiveReply) -> None:
        self.unsaved.add(reply)
        self.latest[reply.model, reply.pk] = reply
        if self.task is None or self.task.done():
            self.flush_requested = asyncio.Event()
            self.task = notifications.start_background_task(self._run())

    async def _run(self) -> None:
        due = time.monotonic() + SAVE_SECONDS
        while self.unsaved:
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self.flush_requested.wait()
            self.flush_requested.clear()
            ended = [reply for reply in self.unsaved if reply.ending]
            running = []
            if time.monotonic() > due - 0.01:
                running = [reply for reply in self.unsaved if not reply.ending]
                due = time.monotonic() + SAVE_SECONDS
            replies_to_stop, postponed = await run_in_database_thread(_save_with_fallback, running, ended)
            for reply in replies_to_stop:
                reply.stop()
            for reply in set(ended) - set(postponed):
                self._remove(reply)
            if postponed:
                await asyncio.sleep(SAVE_SECONDS)

    def _remove(self, reply: LiveReply) -> None:
        self.unsaved.remove(reply)
        if self.latest.get((reply.model, reply.pk)) is reply:
            del self.latest[reply.model, reply.pk]
        reply.saved.set()
        reply.changed.set()


def _save_with_fallback(running: list[LiveReply], ended: list[LiveReply]) -> tuple[list[LiveReply], list[LiveReply]]:
    """Save all together or, if that fails, each alone. Gives those to stop, and those to try again after an outage."""
    try:
        return _save(running, ended), []
    except Exception as error:
        logger.warning("Replies could not be saved: %r", error)
        if len(running) + len(ended) == 1:
            return (
                ([], running + ended)
                if describe_outage(error)
                else (running, [reply for reply in ended if _drop_metadata(reply)])
            )
    outcomes = [_save_with_fallback([reply], []) for reply in running] + [
        _save_with_fallback([], [reply]) for reply in ended
    ]
    return [reply for stop, _ in outcomes for reply in stop], [reply for _, retries in outcomes for reply in retries]


def _drop_metadata(reply: LiveReply) -> bool:
    """Keep only the text of a reply whose row the database refuses. False if that was refused too."""
    fallback = reply.texts | {"status": Status.FAILED, "error": SERVER_ERROR_MESSAGE, "lease": None}
    changed, reply.ending = reply.ending != fallback, fallback
    return changed


@transaction.atomic
def _save(running: list[LiveReply], ended: list[LiveReply]) -> list[LiveReply]:
    """Gives those that are to stop: on request, or because the row is gone or has another writer."""
    for reply in ended:
        reply.model._default_manager.filter(pk=reply.pk, writer=reply.writer).update(**reply.ending or {})
    tables = defaultdict(list)
    for reply in running:
        tables[reply.model].append(reply)
    replies_to_stop = []
    lease = time.time() + LEASE_SECONDS
    with connection.cursor() as cursor:
        for model, group in tables.items():
            table = model._meta.db_table
            cursor.executemany(
                f"UPDATE {table} SET text = %s, reasoning = %s, lease = %s, status = 'writing'"
                " WHERE id = %s AND writer = %s AND status IN ('writing', 'interrupted')",
                [(reply.text, reply.reasoning, lease, reply.pk, reply.writer) for reply in group],
            )
            cursor.execute(f"SELECT id, writer FROM {table} WHERE lease > 0 AND NOT stop_requested")
            active_writers = set(cursor.fetchall())
            replies_to_stop += [reply for reply in group if (reply.pk, reply.writer) not in active_writers]
    return replies_to_stop


_saver = _Saver()
