"""Refusals in OpenAI's error shape."""

import re
from typing import Any

from pydantic import ValidationError

from inference.errors import Busy, ContextFull, NotFound, Refused, Unavailable, Unsupported


class BadParameter(Refused):
    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


class UnsupportedParameter(BadParameter):
    code = "unsupported_parameter"


class BadKey(Refused):
    status = 401
    code = "invalid_api_key"


class Filtered(Refused):
    """A content filter or the model itself refuses this prompt or its answer. Other prompts may be answered."""

    code = "content_filter"


_BY_CODE = {kind.code: kind for kind in (NotFound, Unsupported, ContextFull, Busy, Unavailable)}
_TYPES = {429: "rate_limit_error", 503: "server_error"}
# Only OpenAI has a code for it. The patterns are those of vLLM, llama.cpp and Ollama, of Anthropic, and of Gemini.
_CONTEXT_FULL = re.compile(
    r"context[ _](length|size|window)|maximum model length"
    r"|context limit|(prompt|input) is too long"
    r"|input token count.{0,40}exceeds",
    re.IGNORECASE,
)


def write(error: Refused) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": getattr(error, "param", None), "code": error.code}}


def read(body: Any, status: int = 0) -> Refused:
    """The refusal that a server's error body stands for. `status` is 0 for an error inside a stream."""
    if isinstance(body, list) and body:  # Gemini wraps its error in a list.
        body = body[0]
    error = body.get("error", body) if isinstance(body, dict) else body
    details = error if isinstance(error, dict) else {"message": error}
    message = str(details.get("message") or details.get("detail") or f"HTTP status {status}")
    code = str(details.get("code"))
    if code in _BY_CODE:
        return _BY_CODE[code](message)
    if status == 429:
        return Busy(message)
    if _CONTEXT_FULL.search(message):
        return ContextFull(message)
    return Refused(message) if 400 <= status < 500 or code == Refused.code else Unavailable(message)


def from_validation(error: ValidationError) -> BadParameter:
    first = error.errors(include_input=False)[0]
    parameter = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return UnsupportedParameter(parameter, f"The parameter '{parameter}' is not supported.")
    if not parameter:
        return BadParameter("", f"The request body must be one JSON object. {first['msg']}.")
    return BadParameter(parameter, f"Invalid '{parameter}': {first['msg'].removeprefix('Value error, ')}.")
