"""Rate limits, counted in the database so that they hold across web processes and restarts."""

import hashlib
import math
import time

from django.db import connection

from inference.errors import Busy
from webapp.accounts.models import Counter


class RateLimitError(Busy):
    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(f"{message} Try again in {retry_after} seconds.")
        self.retry_after = retry_after


def count(key: str, *, limit: int, seconds: float, message: str) -> int:
    """Count one event and return how many more the window allows. Past `limit`, raise `RateLimitError`."""
    events, expires = increment(key, amount=1, seconds=seconds)
    if events > limit:
        raise RateLimitError(message, math.ceil(expires - time.time()))
    return limit - events


def increment(key: str, *, amount: int, seconds: float) -> tuple[int, float]:
    """Add `amount` events to a window of `seconds`. Return its count, and the Unix time at which it ends."""
    now, table = time.time(), Counter._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} AS c (key, count, expires) VALUES (%(key)s, %(amount)s, %(end)s) ON CONFLICT (key)"
            " DO UPDATE SET count = CASE WHEN c.expires > %(now)s THEN c.count + %(amount)s ELSE %(amount)s END,"
            " expires = CASE WHEN c.expires > %(now)s THEN c.expires ELSE %(end)s END RETURNING count, expires",
            {"key": _hash_key(key), "amount": amount, "now": now, "end": now + seconds},
        )
        [(events, expires)] = cursor.fetchall()
    return events, expires


def clear(key: str) -> None:
    Counter.objects.filter(key=_hash_key(key)).delete()


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
