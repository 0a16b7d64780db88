"""What the commands that run a server share."""

import socket

from django.core.management.base import CommandParser

from inference.errors import Refused


def add_address_arguments(parser: CommandParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=port, help="default: %(default)s; 0 takes any free port")


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise Refused(f"Cannot listen on {host} port {port}: {reason.split(' (')[0]}. Choose another --port.") from None


def find_free_port(host: str, port: int) -> int:
    """Return `port` if it is free, or any free port if it is 0."""
    with listen(host, port) as listener:
        return listener.getsockname()[1]
