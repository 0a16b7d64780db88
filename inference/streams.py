"""Joining streams of events."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from inference.protocol import Completion, Delta, Event, Finish

Events = AsyncGenerator[Event, None]


class Collector:
    """Joins events into completions."""

    def __init__(self) -> None:
        self._deltas: dict[int, list[Delta]] = defaultdict(list)
        self._finished: dict[int, Completion] = {}

    def add(self, event: Event) -> None:
        if isinstance(event, Delta):
            self._deltas[event.index].append(event)
        else:
            merged = _merge_deltas(event.index, self._deltas.pop(event.index, []))
            self._finished[event.index] = Completion(merged.text, merged.tokens, event, merged.reasoning)

    def get_completions(self) -> list[Completion]:
        """Each finished sample, in the order of their indexes."""
        return [self._finished[index] for index in sorted(self._finished)]


async def collect(events: Events) -> list[Completion]:
    collector = Collector()
    async with aclosing(events):
        async for event in events:
            collector.add(event)
    return collector.get_completions()


def join_deltas(events: list[Event]) -> list[Event]:
    """The events of one sample, with its deltas as one."""
    deltas = [event for event in events if isinstance(event, Delta)]
    if len(deltas) < 2:
        return events
    return [_merge_deltas(deltas[0].index, deltas), *(event for event in events if isinstance(event, Finish))]


def _merge_deltas(index: int, deltas: list[Delta]) -> Delta:
    tokens = [token for delta in deltas for token in delta.tokens]
    return Delta(index, "".join(delta.text for delta in deltas), tokens, "".join(delta.reasoning for delta in deltas))


def merge(streams: Sequence[Events], samples_each: int = 1) -> Events:
    """Run `streams` at once, numbering their samples one after another. One failure ends them all."""
    return streams[0] if len(streams) == 1 else _merge(streams, samples_each)


async def _merge(streams: Sequence[Events], samples_each: int) -> Events:
    queue: asyncio.Queue[Event | Exception | None] = asyncio.Queue(256)

    async def relay(events: Events, offset: int) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    await queue.put(replace(event, index=event.index + offset))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(relay(events, i * samples_each)) for i, events in enumerate(streams)]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
