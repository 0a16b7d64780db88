"""Child processes that end when their parent does, even if it is killed."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any


def spawn(arguments: list[str], environment: dict[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    """Run Python in a process group of its own. Its standard input is a pipe that closes when we end.

    It stays in our session. Linux's autogroup scheduling shares the processor equally between sessions, whatever the
    priorities of their processes, so a training job with a session of its own would take half from the engine.
    """
    root = str(Path(__file__).parents[2])
    if root not in sys.path[1:]:  # A checkout that is not installed.
        environment = {"PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))} | environment
    return subprocess.Popen(
        [sys.executable, "-P", *arguments],  # -P: a `training` package in the current directory is not ours.
        stdin=subprocess.PIPE,
        process_group=None if options.get("start_new_session") else 0,
        env=os.environ | environment | {"WHETSTONE_LIFELINE": "1"},
        **options,
    )


def exit_with_parent() -> None:
    """Exit in good order on a signal. In a spawned child, kill the process group when the parent's pipe closes."""

    def watch(pipe: int) -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)

    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(signal_number) != signal.SIG_IGN or signal_number != signal.SIGHUP:  # Respect nohup.
            signal.signal(signal_number, lambda *_: sys.exit(0))
    if os.environ.pop("WHETSTONE_LIFELINE", None):
        threading.Thread(target=watch, args=(os.dup(0),), name="lifeline", daemon=True).start()


def terminate(*children: "subprocess.Popen[bytes]", timeout: float = 5) -> None:
    """Ask the children to end, then kill whatever is left of their process groups."""
    deadline = time.monotonic() + timeout
    for child in children:
        child.terminate()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(0, deadline - time.monotonic()))
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        if child.stdin:
            child.stdin.close()
