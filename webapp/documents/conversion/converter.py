"""The parent's end of the conversion process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

from inference.errors import Refused
from webapp.documents import limits
from webapp.documents.conversion.formats import check_file, get_suffix
from webapp.documents.conversion.splitting import Chunk

INHERITED_VARIABLES = ("HOME", "LD_LIBRARY_PATH")  # The others may hold secrets.


class Converter:
    """Converts files one at a time in a child process, which is replaced if a file crashes it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def convert(self, path: str, data: bytes) -> list[Chunk]:
        """Return the passages of the file called `path`, or raise `Refused` with the reason why it has none."""
        check_file(path, len(data))
        process = self._process = self._process or _start_process()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):  # The exit code below says why the process ended.
            process.stdin.write(json.dumps([get_suffix(path), len(data)]).encode() + b"\n")
            process.stdin.write(data)
            process.stdin.flush()
        line = process.stdout.readline()
        if not line.endswith(b"\n"):
            exit_code = process.wait()
            self.close()
            raise _make_exit_error(exit_code)
        response = json.loads(line)
        if "error" in response:
            raise Refused(response["error"])
        return [Chunk(*chunk) for chunk in response["chunks"]]

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


def _start_process() -> "subprocess.Popen[bytes]":
    environment = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    environment["PYTHONPATH"] = str(Path(__file__).parents[3])
    command = [sys.executable, "-P", "-m", "webapp.documents.conversion.child"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert process.stdout
    if process.stdout.readline() != b"ready\n":
        raise RuntimeError(f"The conversion process did not start (exit code {process.wait()}).")
    return process


def _make_exit_error(exit_code: int) -> Exception:
    if exit_code == -signal.SIGALRM:
        return Refused(f"Converting the file took more than the limit of {limits.CONVERSION_TIMEOUT_SECONDS} seconds.")
    if exit_code < 0:
        memory_limit = limits.MAX_CONVERSION_MEMORY_BYTES >> 20
        return Refused(f"The file crashed the converter. It is damaged, or needs more than {memory_limit:,} MB.")
    return RuntimeError(f"The conversion process failed (exit code {exit_code}).")
