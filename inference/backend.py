"""A loaded model, as the engine's server sees it."""

import threading
from collections.abc import AsyncGenerator
from contextvars import ContextVar

from inference.errors import Unavailable, Unsupported
from inference.protocol import Event, Generate

# Importing transformers, and building a model with it, change the whole process's state, such as torch's default type.
MODEL_BUILD_LOCK = threading.RLock()
# The server sets this event when the caller of the query that the thread is answering has hung up.
caller_disconnected: ContextVar[threading.Event | None] = ContextVar("caller_left", default=None)


def raise_if_disconnected() -> None:
    """Raise `Unavailable` if the query's caller has disconnected. Call it between the steps of long work."""
    if (disconnected := caller_disconnected.get()) and disconnected.is_set():
        raise Unavailable("The caller has left.")


class Backend:
    """Answers for one base model and every adapter on it.

    Besides `generate`, a backend has one blocking method per `Query` that it supports, named after it:
    `def score(self, query: Score) -> list[Scored]`. The server calls those on worker threads, several at once.
    """

    memory_bytes: int = 0

    def generate(self, request: Generate) -> AsyncGenerator[Event, None]:
        """Stream events until each sample has finished. Closing the generator cancels the work."""
        raise Unsupported(f"{request.model.name} does not write text.")

    def close(self) -> None:
        """Free what the model holds. No request is running when this is called."""
