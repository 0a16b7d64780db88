import logging
import time
from typing import Any

from django.conf import settings
from django.core.management.base import CommandParser
from django.db import connection
from filelock import FileLock, Timeout

from inference.errors import Refused
from webapp.runtime import child_process, commands, listening

logger = logging.getLogger(__name__)


class Command(commands.Command):
    help = "Run the web server, the engine and a worker, and restart any that dies."

    def add_arguments(self, parser: CommandParser) -> None:
        listening.add_address_arguments(parser, 8000)
        parser.add_argument("--no-starter", action="store_true", help="do not add the starter models")

    def handle(self, *args: Any, host: str, port: int, no_starter: bool, **options: Any) -> None:
        child_process.exit_with_parent()
        connection.close()
        port = listening.find_free_port(host, port)
        commands_to_run = [["web", "--host", host, "--port", str(port), *["--no-starter"] * no_starter], ["worker"]]
        if not settings.ENGINE_URLS:
            commands_to_run.append(["engine", "--port", str(listening.find_free_port("127.0.0.1", 0))])
        try:
            with FileLock(settings.HOME / "serve.lock", timeout=0):
                supervise(commands_to_run)
        except Timeout:
            raise Refused(f"Whetstone is already running on {settings.HOME}.") from None


def supervise(commands_to_run: list[list[str]]) -> None:
    def start(arguments: list[str]) -> Any:
        return child_process.spawn(["-m", "webapp", *arguments], {})

    children = [start(arguments) for arguments in commands_to_run]
    next_start = [time.monotonic()] * len(commands_to_run)
    try:
        while True:
            time.sleep(0.2)
            for index, arguments in enumerate(commands_to_run):
                if children[index].poll() is None or time.monotonic() < next_start[index]:
                    continue
                logger.warning(
                    "The %s process ended with status %s. Restarting it.", arguments[0], children[index].poll()
                )
                child_process.terminate(children[index])
                children[index] = start(arguments)
                next_start[index] = time.monotonic() + 5  # So that a crash loop does not use up the processor.
    finally:
        child_process.terminate(*children)
