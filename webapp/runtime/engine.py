"""Reaching the engine from Django."""

from functools import lru_cache
from typing import TYPE_CHECKING

from django.conf import settings

from webapp.runtime import addresses

if TYPE_CHECKING:
    from inference.client import Client


def get_client() -> "Client":
    return _create_client(
        tuple(settings.ENGINE_URLS or filter(None, [addresses.read_address("engine")])), settings.ENGINE_SECRET
    )


@lru_cache(maxsize=4)
def _create_client(urls: tuple[str, ...], secret: str) -> "Client":
    from inference.client import Client

    return Client(list(urls), secret)
