"""Who calls the API: one query finds the key, its owner and its limits, and rate limits are counted in blocks."""

import math
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

from django.db import connection
from django.utils import timezone

from inference.errors import Busy
from inference.wire.errors import BadKey
from webapp.accounts import keys, throttle
from webapp.accounts.models import ApiKey, User
from webapp.catalog.models import CatalogStamp
from webapp.serving import usage
from webapp.serving.models import KeyLimit

REQUESTS_PER_MINUTE = 3000  # for all of a user's keys that have no limit of their own
BLOCKS_PER_LIMIT = 100  # a process takes this fraction of a rate limit from the database at a time
LAST_USED_RESOLUTION = timedelta(minutes=10)
# Raw, since building this query with the ORM takes several times as long as running it.
_CALLER_QUERY = f"""
    SELECT u.id, u.username, u.role, k.id, (k.last_used IS NULL OR k.last_used < %s),
        l.requests_per_minute, l.monthly_budget, (SELECT token FROM {CatalogStamp._meta.db_table})
    FROM {ApiKey._meta.db_table} k
    JOIN {User._meta.db_table} u ON u.id = k.user_id
    LEFT JOIN {KeyLimit._meta.db_table} l ON l.key_id = k.id
    WHERE k.key_hash = %s AND u.is_active
"""


class BudgetExceededError(Busy):
    code = "insufficient_quota"
    retry_after = 3600


@dataclass(frozen=True)
class Caller:
    user: User
    key_id: int
    catalog_stamp: str | None  # the state of the catalog when the request was admitted
    rate_limit: int
    remaining_requests: int
    monthly_budget: float | None
    monthly_cost: float  # 0 for a key without a budget

    def check_budget(self) -> None:
        if self.monthly_budget is not None and self.monthly_cost >= self.monthly_budget:
            raise BudgetExceededError(
                f"This key has spent its monthly budget of {self.monthly_budget:g}. An admin can raise it."
            )


@dataclass
class _Block:
    """The positions from `used` up to `end` in one minute's count, which this process may hand out."""

    used: int
    end: int
    expires: float


_blocks: dict[tuple[str, int], _Block] = {}
_blocks_lock = threading.Lock()


def admit_caller(key: str) -> Caller:
    """Authenticate `key`, and count the request against its rate limit."""
    now = timezone.now()
    idle_since = connection.ops.adapt_datetimefield_value(now - LAST_USED_RESOLUTION)
    with connection.cursor() as cursor:
        cursor.execute(_CALLER_QUERY, [idle_since, keys.hash_token(key)])
        rows = cursor.fetchall()
    if not rows:
        raise BadKey("The API key is missing, wrong or revoked. You can make a key on your account page.")
    [(user_id, username, role, key_id, is_idle, key_limit, budget, catalog_stamp)] = rows
    user = User.from_db(connection.alias, ["id", "username", "role", "is_active"], [user_id, username, role, True])
    if is_idle:
        ApiKey.objects.filter(pk=key_id).update(last_used=now)
    if key_limit is None:
        limit = REQUESTS_PER_MINUTE
        remaining = _count_request(f"api:{user.pk}", limit, "from one user")
    else:
        limit = key_limit
        remaining = _count_request(f"api-key:{key_id}", limit, "with this key")
    monthly_cost = 0 if budget is None else usage.get_monthly_cost(key_id)
    return Caller(user, key_id, catalog_stamp, limit, remaining, budget, monthly_cost)


def _count_request(counter: str, limit: int, scope: str) -> int:
    """Return how many more requests this minute allows. The limit is never exceeded, across all web processes."""
    with _blocks_lock:
        block = _blocks.get((counter, limit))
        if block and block.used < min(block.end, limit) and block.expires > time.time():
            block.used += 1
            return limit - block.used
    size = max(1, limit // BLOCKS_PER_LIMIT)
    end, expires = throttle.increment(counter, amount=size, seconds=60)
    used = end - size + 1
    if used > limit:
        message = f"The API takes {limit:,} requests a minute {scope}."
        raise throttle.RateLimitError(message, math.ceil(expires - time.time()))
    with _blocks_lock:
        _blocks[counter, limit] = _Block(used, end, expires)
    return limit - used
