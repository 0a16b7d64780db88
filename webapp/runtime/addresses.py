"""Where this home's processes listen. Each announces itself in a file, so that commands need no settings."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings


def format_url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def publish_address(role: str, address: str) -> Iterator[None]:
    """Publish `address` for `role` as a symbolic link, which is created atomically and needs no free disk block."""
    link = settings.HOME / f"{role}.address"
    link.unlink(missing_ok=True)
    link.symlink_to(address.removeprefix("http://"))
    try:
        yield
    finally:
        link.unlink(missing_ok=True)


def read_address(role: str) -> str | None:
    try:
        return f"http://{(settings.HOME / f'{role}.address').readlink()}"
    except FileNotFoundError:
        return None


def build_public_url(path: str) -> str:
    """Return the absolute URL at which a user can open `path`."""
    return (settings.PUBLIC_URL or read_address("web") or "http://127.0.0.1:8000") + path
