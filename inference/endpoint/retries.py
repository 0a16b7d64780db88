"""What to change, or how long to wait, before a request that an external server refused is sent again."""

import asyncio
import random

from inference.endpoint.quirks import Body, find_named_causes, is_max_tokens_error, list_sampling_values
from inference.errors import ContextFull, Refused
from inference.protocol import Generate
from inference.transport import RateLimited, ServerError

RATE_LIMIT_SECONDS = {"chat": 5, "background": 900}  # the total wait of one request, when told to retry later
SERVER_ERROR_DELAYS = {"chat": (0.25, 0.5), "background": (0.5, 1, 2, 4)}  # seconds before each retry


class RetryState:
    """The retries of one request. It shortens the messages of `body` in place."""

    def __init__(self, request: Generate, body: Body) -> None:
        self.suspected: set[str] = set()  # left out of the next attempt, in the form of `Quirks.refused`
        self.omits_max_tokens = False
        self.dropped_messages = 0
        self._request, self._body = request, body
        self._rate_limit_seconds: float = RATE_LIMIT_SECONDS[request.priority]
        self._server_error_delays = list(SERVER_ERROR_DELAYS[request.priority])

    async def prepare_retry(self, error: Refused, sent: Body) -> bool:
        """Wait or change the request, given that `sent` failed with `error`. Return False if nothing could help."""
        if isinstance(error, RateLimited) and error.retry_after <= self._rate_limit_seconds:
            self._rate_limit_seconds -= error.retry_after
            await asyncio.sleep(error.retry_after * random.uniform(1, 1.1))
            return True
        if isinstance(error, ServerError) and self._server_error_delays:
            await asyncio.sleep(self._server_error_delays.pop(0) * random.uniform(0.75, 1.25))
            return True
        if is_max_tokens_error(error) and not self.omits_max_tokens:
            self.omits_max_tokens = True
            return True
        if type(error) is Refused:  # a 4xx status with no more specific cause
            return self._suspect(find_named_causes(error, sent)) or self._suspect(list_sampling_values(sent))
        return isinstance(error, ContextFull) and self._request.truncate and self._drop_oldest_turns()

    def _suspect(self, causes: set[str]) -> bool:
        has_new_cause = not causes <= self.suspected
        self.suspected |= causes
        return has_new_cause

    def _drop_oldest_turns(self) -> bool:
        """Drop the oldest quarter of the exchanges, since another server's tokens cannot be counted here."""
        messages = self._body.get("messages", [])
        user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if len(user_indices) < 2:
            return False
        start = user_indices[max(1, len(user_indices) // 4)]
        system_messages = [message for message in messages[:start] if message["role"] == "system"]
        self._body["messages"] = system_messages + messages[start:]
        self.dropped_messages += start - len(system_messages)
        self.omits_max_tokens = False
        return True
