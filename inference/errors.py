"""Errors whose message is meant for the person who asked. Pages, commands, jobs and the API show them as they are."""


class Refused(Exception):
    """The request cannot be carried out. The message names the cause and, where there is one, the remedy."""

    status = 400
    code = "invalid_request"


class NotFound(Refused):
    status = 404
    code = "not_found"


class Unsupported(Refused):
    """This kind of model cannot do what was asked."""

    code = "unsupported"


class ContextFull(Refused):
    code = "context_length_exceeded"


class TransientError(Refused):
    """The same request may succeed later, so a handler of `Refused` must not discard the input because of it."""


class Busy(TransientError):
    """A queue is full or a rate limit is reached."""

    status = 429
    code = "rate_limit_exceeded"


class Unavailable(TransientError):
    """A server cannot be reached, or broke off its answer."""

    status = 503
    code = "unavailable"
