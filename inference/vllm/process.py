"""One vLLM server: starting it on loopback behind a key, seeing whether it lives, and stopping it."""

import logging
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from inference import vllm
from inference.errors import Unavailable
from inference.transport import Server

log = logging.getLogger(__name__)
START_SECONDS = 1800  # A large model is read from disk, compiled and captured as CUDA graphs.
READ_TIMEOUT_SECONDS = 3600  # A background request may wait that long in vLLM's queue.
EXIT_SECONDS = 10
HOST = "127.0.0.1"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": HOST,  # for the sockets between its own processes
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}
_ERROR = re.compile(r"\b\w*(?:Error|Exception|error): (?!Engine ?[cC]ore |1 validation).+|Value error, .+")


def format_options(options: Mapping[str, object]) -> list[str]:
    """Return the command-line arguments for `options`, which maps a flag to a value, a list or True."""
    arguments = []
    for flag, value in options.items():
        arguments.append(flag)
        if value is not True:
            arguments += value if isinstance(value, list) else [str(value)]
    return arguments


class VllmProcess:
    """Ready to answer once it has been made."""

    def __init__(
        self, name: str, options: Mapping[str, object], environment: Mapping[str, str], log_file: Path
    ) -> None:
        """Those `options` that VLLM_COMMAND has itself are left to it."""
        self.log_file, self._broken = log_file, False
        with socket.create_server((HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        key, command = secrets.token_urlsafe(32), vllm.get_command()
        self.server = Server(
            f"http://{HOST}:{self._port}/v1", key, f"vLLM, for {name},", READ_TIMEOUT_SECONDS, is_external=True
        )
        configured_flags = {part.partition("=")[0] for part in command}
        command += format_options({flag: value for flag, value in options.items() if flag not in configured_flags})
        command += ["--host", HOST, "--port", str(self._port)]
        program = shutil.which(command[0]) or command[0]  # vLLM runs tools of its own environment, such as ninja.
        directories = [
            os.environ.get("PATH", os.defpath),
            *{os.path.dirname(p) for p in (program, os.path.realpath(program))},
        ]
        environment = {"PATH": os.pathsep.join(filter(None, directories)), **environment}
        if log_file.exists():  # It says why the last server ended.
            log_file.replace(log_file.with_suffix(".previous.log"))
        with log_file.open("wb") as output:
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", Path(__file__).with_name("watchdog.py"), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
                env=os.environ | ENVIRONMENT | environment | {"VLLM_API_KEY": key},  # Arguments are visible to all.
            )
        try:
            self._wait_until_ready(name)
        except BaseException:
            self.stop()
            raise

    @property
    def alive(self) -> bool:
        return not self._broken and self._watchdog.poll() is None

    def check(self) -> None:
        """After a failed request. When vLLM's engine core has died, its HTTP server lingers for a while."""
        self._broken = self._broken or self._is_healthy() is False

    def read_last_error(self) -> str:
        return (_ERROR.findall(self.log_file.read_text(errors="replace")) or ["its log has no error"])[-1][:300]

    def stop(self) -> None:
        """Returns when its processes have ended, and so have given their GPU memory back."""
        children: list[psutil.Process] = []
        with suppress(psutil.NoSuchProcess):
            children = (
                psutil.Process(self._watchdog.pid).children(recursive=True) if self._watchdog.poll() is None else []
            )
        assert self._watchdog.stdin
        self._watchdog.stdin.close()
        self._watchdog.wait()
        deadline = time.monotonic() + EXIT_SECONDS
        for child in children:
            with suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.02)

    def _wait_until_ready(self, name: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._is_healthy():
            if not self.alive or time.monotonic() > deadline:
                log.error("vLLM did not start for %s. Its log is %s", name, self.log_file)
                raise Unavailable(f"vLLM did not start for {name}: {self.read_last_error()}")
            time.sleep(0.25)

    def _is_healthy(self) -> bool | None:
        """None if it is too busy to say."""
        connection = HTTPConnection(HOST, self._port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except TimeoutError:
            return None
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()
