"""A worker's sign of life outside the database.

While another connection holds SQLite's write lock, a worker cannot renew its leases, though it is alive. All the
processes of a SQLite installation share one home, so the worker also touches a file there.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from django.conf import settings
from django.db import connection

from webapp.jobs.models import LEASE


def _get_heartbeat_path(worker: str) -> Path:
    return settings.HOME / "workers" / worker


@contextmanager
def run_heartbeat(worker: str) -> Iterator[None]:
    """Touch the heartbeat file of `worker` every second, from a thread that never waits for the database."""
    path, stopped = _get_heartbeat_path(worker), threading.Event()

    def send_heartbeats() -> None:
        while not stopped.wait(1):
            with suppress(OSError):
                path.parent.mkdir(exist_ok=True)
                path.touch()
        path.unlink(missing_ok=True)

    thread = threading.Thread(target=send_heartbeats, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def is_beating(worker: str) -> bool:
    """Always False on PostgreSQL, where nothing holds up a renewal and a worker may be on another machine."""
    with suppress(FileNotFoundError):
        return (
            connection.vendor == "sqlite"
            and time.time() - _get_heartbeat_path(worker).stat().st_mtime < LEASE.total_seconds()
        )
    return False


def delete_stale_heartbeats() -> None:
    for path in _get_heartbeat_path("").glob("*"):
        if not is_beating(path.name):
            path.unlink(missing_ok=True)
