"""Runs a script of `evaluation/confined` under bubblewrap.

Inside there are the system's libraries, Python and the packages asked for, all read-only, and a small /tmp. There is
no network, no environment of ours, and no way to start a process or a thread.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from evaluation import seccomp
from inference.errors import Unsupported

MEMORY_BYTES = 1024 * 2**20
DISK_BYTES = 16 * 2**20
OPEN_FILES = 64
TIMEOUT_FACTOR = 6  # the clock's limit is this many times the processor's, so that a busy machine fails nobody

_SCRIPTS = Path(__file__).with_name("confined")
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")


def run(script: str, request: Any, *, seconds: int, packages: tuple[str, ...] = ()) -> list[Any]:
    """Give `request` to the script's `main`, and return what it yields within `seconds` of processor time."""
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise Unsupported("This task runs what the model writes, so it needs a sandbox: install bubblewrap (Linux).")
    limits = {"CPU": seconds, "AS": MEMORY_BYTES, "FSIZE": DISK_BYTES, "NOFILE": OPEN_FILES, "CORE": 0}
    with TemporaryFile() as rules, TemporaryFile() as replies, TemporaryFile() as errors:
        rules.write(seccomp.build_filter())
        rules.seek(0)
        command = [bwrap, "--seccomp", str(rules.fileno()), *_build_bwrap_args(packages)]
        command += [_get_python_path(), "-S", "-B", "-X", "utf8", "/confined/start.py", script, json.dumps(limits)]
        streams: dict[str, Any] = {"input": json.dumps(request).encode(), "stdout": replies, "stderr": errors}
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command, pass_fds=[rules.fileno()], env={}, timeout=seconds * TIMEOUT_FACTOR, **streams)
        replies.seek(0)
        errors.seek(0)
        if lines := _parse(replies.read(DISK_BYTES).splitlines()):
            return lines[1:]
        # A broken sandbox must not pass for a model that fails.
        cause = (errors.read(4000).decode(errors="replace").strip().splitlines() or ["it did not start"])[-1]
        raise Unsupported(f"This task runs what the model writes, and the sandbox does not work here: {cause}")


def verify(script: str, request: Any, expected: Any, packages: tuple[str, ...] = ()) -> None:
    """Raise Unsupported unless running `script` on `request` yields exactly `expected`."""
    if (replies := run(script, request, seconds=30, packages=packages)) != [expected]:
        raise Unsupported(f"The sandbox does not work here: a trial in it gave {replies}.")


def _parse(lines: list[bytes]) -> list[Any]:
    replies = []
    with suppress(ValueError, RecursionError):
        for line in lines:
            replies.append(json.loads(line))
    return replies


def _get_python_path() -> str:
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


@cache
def _build_bwrap_args(packages: tuple[str, ...]) -> list[str]:
    options = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    options += ["--dev", "/dev", "--size", str(DISK_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    prefix = Path(sys.base_prefix).resolve()
    stdlib = Path(sysconfig.get_path("stdlib")).resolve()
    for path in (*_LIBRARIES, prefix / "lib", stdlib, _get_python_path()):
        options += ["--ro-bind-try", str(path), str(path)]
    # The application itself may be installed beside the standard library.
    if (installed := stdlib / "site-packages").is_dir():
        options += ["--tmpfs", str(installed), "--remount-ro", str(installed)]
    for package in map(distribution, packages):
        for name in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
            options += ["--ro-bind", str(package.locate_file(name)), f"/packages/{name}"]
    options += ["--ro-bind", str(_SCRIPTS), "/confined", "--remount-ro", "/dev", "--remount-ro", "/"]
    environment = {"PYTHONPATH": "/packages", "PYTHONHASHSEED": "0", "HOME": "/tmp", "OPENBLAS_NUM_THREADS": "1"}
    for name, value in (environment | {"LD_LIBRARY_PATH": str(prefix / "lib")}).items():
        options += ["--setenv", name, value]
    return options
