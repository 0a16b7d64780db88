"""Periodic housekeeping. Several processes may sweep at once, so each sweep must be safe to repeat."""

import logging
import threading
import time

from django.db import connection
from django.utils.module_loading import import_string

logger = logging.getLogger(__name__)
SWEEPS: dict[str, float] = {}
_WORKER_SWEEPS: dict[str, float] = {}


def register(function: str, *, every: float, on_workers: bool = False) -> None:
    """Call the function at this dotted path, which takes no arguments, every so many seconds in each web process.

    With `on_workers`, workers call it too: for what each machine keeps on its own disk.
    """
    SWEEPS[function] = every
    if on_workers:
        _WORKER_SWEEPS[function] = every


def start_on_worker() -> None:
    threading.Thread(target=_run_sweeps, args=(_WORKER_SWEEPS, 0), name="sweeper", daemon=True).start()


def start() -> None:
    """Slow, rare sweeps have a thread of their own, so that they never hold up those that recover work."""
    frequent = {path: every for path, every in SWEEPS.items() if every < 60}
    rare = {path: every for path, every in SWEEPS.items() if every >= 60}
    for sweeps, delay in (frequent, 0), (rare, 60):
        threading.Thread(target=_run_sweeps, args=(sweeps, delay), name="sweeper", daemon=True).start()


def _run_sweeps(sweeps: dict[str, float], delay: float) -> None:
    due = dict.fromkeys(sweeps, time.monotonic() + delay)
    while True:
        time.sleep(1)
        for path, every in sweeps.items():
            if time.monotonic() < due[path]:
                continue
            due[path] = time.monotonic() + every
            try:
                import_string(path)()
            except Exception as error:
                logger.warning("%s failed and will be tried again: %r", path, error)
                connection.close()
                # After a restart of PostgreSQL, a request would wait twice as long after each dead connection it drew.
                if pool := getattr(connection, "pool", None):
                    pool.check()
