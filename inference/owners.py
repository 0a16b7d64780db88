"""Limits on how much of a shared pool one owner may use."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class OwnerSemaphores:
    """A semaphore for each owner, which lasts while anyone holds it or waits for it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._semaphores: WeakValueDictionary[tuple[object, str], asyncio.Semaphore] = WeakValueDictionary()

    def get_semaphore(self, owner: str) -> asyncio.Semaphore:
        """Return the semaphore of `owner` in the running event loop, for `async with`."""
        return self._semaphores.setdefault((asyncio.get_running_loop(), owner), asyncio.Semaphore(self._size))


class OwnerThreads:
    """One thread for each owner who has work. Their calls follow each other without waiting for a busy event loop."""

    def __init__(self) -> None:
        self._threads: WeakValueDictionary[str, ThreadPoolExecutor] = WeakValueDictionary()

    async def run(self, owner: str, work: Callable[[], T]) -> T:
        thread = self._threads.setdefault(owner, ThreadPoolExecutor(1, "owner"))  # It ends once nobody holds it.
        submitted = thread.submit(work)
        result = asyncio.wrap_future(submitted)
        try:
            return await asyncio.shield(result)
        finally:
            if not submitted.cancel():  # A caller who hangs up cannot stop the thread, and keeps it until it is done.
                await asyncio.gather(result, return_exceptions=True)
