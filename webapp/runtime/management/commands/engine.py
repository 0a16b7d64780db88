from typing import Any

from django.conf import settings
from django.core.management.base import CommandParser

from webapp.runtime import addresses, child_process, commands, listening


class Command(commands.Command):
    help = "Run only the engine, which holds the models."
    needs_database = False

    def add_arguments(self, parser: CommandParser) -> None:
        listening.add_address_arguments(parser, 8001)

    def handle(self, *args: Any, host: str, port: int, **options: Any) -> None:
        child_process.exit_with_parent()
        port = listening.find_free_port(host, port)
        with addresses.publish_address("engine", addresses.format_url(host, port)):
            from inference import devices, server, vllm  # After the address is out, so that `serve` need not wait.

            budget = devices.get_memory_budget(for_vllm=bool(vllm.get_command()))
            server.main(host, port, settings.ENGINE_SECRET, budget)
