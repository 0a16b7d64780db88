"""Database work for sockets, on threads of its own so that it waits for no other synchronous code.

These threads save everybody's replies, so nothing slow, such as rendering Markdown, may run on them.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from django.db import connection

T = TypeVar("T")


async def run_in_database_thread(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_get_executor(), _run, function, arguments)


@cache
def _get_executor() -> ThreadPoolExecutor:
    """SQLite has one writer, and more threads would only sleep on its lock."""
    return ThreadPoolExecutor(1 if connection.vendor == "sqlite" else 4, "replies")


def _run(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    try:
        return function(*arguments)
    finally:
        connection.close()  # which gives it back to the pool
