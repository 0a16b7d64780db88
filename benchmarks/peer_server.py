"""A peer's web server on loopback, with a directory of its own."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from tests.support.servers import wait_until


@contextmanager
def run_peer_server(command: list[Any], health: str, data_variable: str, **settings: str) -> Iterator[int]:
    """Gives the id of the process, once `health` answers. `data_variable` is the peer's setting for its directory."""

    def is_ready() -> bool:
        assert process.poll() is None, f"{command[0]} ended."
        with suppress(httpx.TransportError):
            return httpx.get(health).is_success
        return False

    with tempfile.TemporaryDirectory() as directory:
        environment = {"PATH": os.environ["PATH"], "HOME": directory, data_variable: directory, **settings}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(list(map(str, command)), cwd=directory, env=environment, process_group=0, **quiet)
        try:
            wait_until(is_ready, 300)
            yield process.pid
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
