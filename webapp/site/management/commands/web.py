import gc
from typing import Any

import uvicorn
from channels.routing import get_default_application
from django.conf import settings
from django.core.management.base import CommandParser
from django.urls import get_resolver

from webapp.accounts.invitations import create_first_admin_link
from webapp.catalog.starters import add_starters
from webapp.runtime import addresses, child_process, commands, listening, sweeper


class Command(commands.Command):
    help = "Run only the web server."

    def add_arguments(self, parser: CommandParser) -> None:
        listening.add_address_arguments(parser, 8000)
        parser.add_argument("--no-starter", action="store_true", help="do not add the starter models")

    def handle(self, *args: Any, host: str, port: int, no_starter: bool, **options: Any) -> None:
        child_process.exit_with_parent()
        listener = listening.listen(host, port)
        settings.ALLOWED_HOSTS.append(f"[{host}]" if ":" in host else host)
        gc.disable()  # Importing the views makes no garbage.
        config = uvicorn.Config(
            get_default_application(),
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            ws_max_size=2**22,
            ws_per_message_deflate=False,  # Its window takes more memory per socket than small events could save.
            timeout_graceful_shutdown=2,
        )
        get_resolver().check()  # Loads every view now, and not in the first request.
        gc.freeze()
        gc.enable()
        if not no_starter:
            add_starters()
        sweeper.start()
        with addresses.publish_address("web", addresses.format_url(host, listener.getsockname()[1])):
            self.stdout.write(f"Whetstone is running at {addresses.build_public_url('/')}")
            if link := create_first_admin_link():
                self.stdout.write(f"Create the first admin with this one-time link: {link}")
            self.stdout.flush()
            uvicorn.Server(config).run(sockets=[listener])
