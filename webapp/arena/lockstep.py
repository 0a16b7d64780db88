"""Two answers shown at one pace, so that speed, chunk size and failure do not tell the models apart.

Both sides advance by the same number of characters at the same moment, as fast as the slower model allows. When one
ends, the other keeps the pace that they had. Reasoning passes straight through to be saved, since no page shows it yet.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from inference.errors import Refused, Unavailable
from inference.protocol import Delta, Event, Finish
from inference.streams import Events, merge

log = logging.getLogger(__name__)

STEP_CHARACTERS = 16
MIN_STEP_SECONDS = 0.02
DEFAULT_STEP_SECONDS = 0.08  # the pace when one answer was too short to set one
MEASURED_STEPS = 3
MAX_BUFFERED_CHARACTERS = 200_000  # characters
FAILED = "One of the two models could not answer."


@dataclass
class _Side:
    buffered_text: str = ""
    finish: Finish | None = None
    ended: bool = False  # on the page
    has_consumer: bool = False
    out: asyncio.Queue[Event | Refused] = field(default_factory=asyncio.Queue)


class Lockstep:
    """`side(0)` and `side(1)` stand in for the two streams. The cause of a failure goes only to `keep_cause`."""

    def __init__(self, streams: Sequence[Events], keep_cause: Callable[[str], Awaitable[object]]) -> None:
        self.streams, self.keep_cause = streams, keep_cause
        self.sides = [_Side() for _ in streams]
        self.arrived = asyncio.Event()
        self.task: asyncio.Task[None] | None = None

    async def stream_side(self, number: int) -> Events:
        self.task = self.task or asyncio.create_task(self._run())
        side = self.sides[number]
        side.has_consumer = True
        try:
            while True:
                event = await side.out.get()
                if isinstance(event, Refused):
                    raise event
                yield event
                if isinstance(event, Finish):
                    return
        finally:
            side.has_consumer = False
            if not any(other.has_consumer for other in self.sides):
                self.task.cancel()

    async def _run(self) -> None:
        showing = asyncio.create_task(self._show())
        try:
            await self._read()
            await showing
        except Exception as error:
            showing.cancel()
            if not isinstance(error, Refused):
                log.exception("A battle failed")
            try:
                await self.keep_cause(str(error) if isinstance(error, Refused) else "The server's log has the cause.")
            finally:
                for side in self.sides:
                    side.out.put_nowait(Unavailable(FAILED))
        finally:
            showing.cancel()

    async def _read(self) -> None:
        async with aclosing(merge(self.streams)) as events:
            async for event in events:
                side = self.sides[event.index]
                if isinstance(event, Delta):
                    if event.reasoning:
                        side.out.put_nowait(Delta(0, "", reasoning=event.reasoning))
                    side.buffered_text += event.text
                    if len(side.buffered_text) > MAX_BUFFERED_CHARACTERS:
                        raise Unavailable("A model's server went on far past the limit of tokens.")
                else:
                    side.finish = replace(event, index=0)
                self.arrived.set()

    async def _show(self) -> None:
        clock = asyncio.get_running_loop().time
        step_times: list[float] = []  # when each step was shown while both were writing
        while writing := [side for side in self.sides if not side.ended]:
            while not all(side.finish or len(side.buffered_text) > STEP_CHARACTERS for side in writing):
                self.arrived.clear()
                await self.arrived.wait()
            for side in writing:
                text, side.buffered_text = side.buffered_text[:STEP_CHARACTERS], side.buffered_text[STEP_CHARACTERS:]
                side.out.put_nowait(Delta(0, text))
                if side.finish and not side.buffered_text:
                    side.ended = True
                    side.out.put_nowait(side.finish)
            if len(writing) == len(self.sides):
                step_times.append(clock())
                await asyncio.sleep(MIN_STEP_SECONDS)
            else:
                await asyncio.sleep(_compute_step_seconds(step_times))


def _compute_step_seconds(timestamps: Sequence[float]) -> float:
    if len(timestamps) <= MEASURED_STEPS:
        return DEFAULT_STEP_SECONDS
    return (timestamps[-1] - timestamps[0]) / (len(timestamps) - 1)
