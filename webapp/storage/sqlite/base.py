"""Two changes to Django's back end.

Connections are reused. Under ASGI every request has a thread of its own, and so a connection of its own. Opening one
means parsing the schema, and closing the last one a checkpoint with several syncs to disk: more than most requests
take themselves.

Writers take turns. SQLite has no queue for its write lock: a waiter sleeps and tries again, so a connection that
writes back to back can starve it for as long as it goes on. Here a connection holds a shared `flock` while it asks for
the write lock, and one that has just written lets those waiters through before it asks again.
"""

import atexit
import fcntl
import sqlite3
import time
from collections import defaultdict, deque
from contextlib import suppress
from typing import IO, Any

from django.db.backends.sqlite3 import base

from webapp.storage.search_terms import normalize_text

MAX_IDLE = 8
MAX_BUSY_SLEEP = 0.1  # between two tries of SQLite's busy handler
_WRITES = ("BEGIN IMMEDIATE", "INSERT", "UPDATE", "DELETE")
_idle: defaultdict[str, deque[sqlite3.Connection]] = defaultdict(deque)


class DatabaseWrapper(base.DatabaseWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._last_write = 0.0
        self.execute_wrappers.append(self._execute_fairly)

    def get_new_connection(self, conn_params: dict[str, Any]) -> sqlite3.Connection:
        try:
            return _idle[str(conn_params["database"])].pop()
        except IndexError:
            connection = super().get_new_connection(conn_params)
        connection.create_function("normalize_text", 1, normalize_text, deterministic=True)
        return connection

    def _execute_fairly(self, execute: Any, sql: str, *arguments: Any) -> Any:
        if self.connection.in_transaction or not sql.startswith(_WRITES):
            return execute(sql, *arguments)
        with open(f"{self.settings_dict['NAME']}-waiters", "ab", buffering=0) as waiters:
            if time.monotonic() - self._last_write < MAX_BUSY_SLEEP:
                _yield_to_waiters(waiters)
            with suppress(BlockingIOError):
                fcntl.flock(waiters, fcntl.LOCK_SH | fcntl.LOCK_NB)
            result = execute(sql, *arguments)
        self._last_write = time.monotonic()
        return result

    def _commit(self) -> None:
        super()._commit()  # type: ignore[misc]
        self._last_write = time.monotonic()

    def _close(self) -> None:
        idle, used = _idle[str(self.settings_dict["NAME"])], self.connection
        if used is None:
            return
        if len(idle) < MAX_IDLE and not (self.errors_occurred or used.in_transaction):
            idle.append(used)
        else:
            used.close()


def _yield_to_waiters(waiters: IO[bytes]) -> None:
    """Return when nobody is waiting, or when each waiter has had a try."""
    deadline = time.monotonic() + 1.2 * MAX_BUSY_SLEEP
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(waiters, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.001)


@atexit.register
def _close_idle() -> None:
    """So that the write-ahead log is folded into the database file."""
    for idle in _idle.values():
        while idle:
            idle.pop().close()
