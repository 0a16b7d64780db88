"""The thread that steps a model's scheduler for callers on other threads."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from queue import SimpleQueue

from inference.errors import Busy
from inference.llm.runners.base import Runner
from inference.llm.scheduler import Scheduler, SchedulingGroup
from inference.llm.sequences import Sequence

QUEUE_LIMITS = (256, 4096)  # one owner's unfinished sequences: chat, background
FULL_QUEUES = 16  # All owners together may have this many times as much.
log = logging.getLogger(__name__)


class ModelThread:
    def __init__(self, runner: Runner) -> None:
        self._inbox: SimpleQueue[list[Sequence] | None] = SimpleQueue()
        self._accepted: tuple[set[Sequence], set[Sequence]] = set(), set()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run_scheduler, args=[runner], name="scheduler", daemon=True)
        self._thread.start()

    @contextmanager
    def run_sequences(self, sequences: list[Sequence]) -> Iterator[None]:
        """Run sequences of one owner and priority. Leaving cancels those that have not finished."""
        background, owner = SchedulingGroup.from_sequence(sequences[0])
        accepted, limit = self._accepted[background], QUEUE_LIMITS[background]
        with self._lock:
            owners = [sequence.owner for sequence in accepted if not sequence.done]
            if (owner_count := owners.count(owner)) + len(sequences) > limit:
                raise Busy(f"The model already has {owner_count:,} requests of yours to answer. Try again shortly.")
            if len(owners) + len(sequences) > FULL_QUEUES * limit:
                raise Busy(f"The model already has {len(owners):,} requests to answer. Try again shortly.")
            accepted.update(sequences)
        self._inbox.put(sequences)
        try:
            yield
        finally:
            for sequence in sequences:
                sequence.done = True
            with self._lock:
                accepted.difference_update(sequences)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run_scheduler(self, runner: Runner) -> None:
        scheduler = Scheduler(runner)
        while True:
            while not scheduler.busy or not self._inbox.empty():
                if (sequences := self._inbox.get()) is None:
                    return
                for sequence in sequences:
                    scheduler.add(sequence)
            try:
                scheduler.step()
            except Exception as error:  # Nobody may be left waiting for a thread that has died.
                log.exception("The scheduler failed")
                for sequence in chain(scheduler.running, *scheduler.waiting.values()):
                    sequence.on_error(error)
                scheduler = Scheduler(runner)
