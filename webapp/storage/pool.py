"""Sharing a process's few PostgreSQL connections between its requests."""

from django.db import connection


def release_connection() -> None:
    """Call before a long wait. Django keeps a request's connection until its response has been sent."""
    if connection.vendor == "postgresql" and not connection.in_atomic_block:
        connection.close()
