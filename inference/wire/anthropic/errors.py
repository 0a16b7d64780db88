"""Anthropic's error shape."""

from typing import Any

PATH_PREFIX = "/v1/messages"
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def build_error(message: str, status: int) -> dict[str, Any]:
    default_type = "api_error" if status >= 500 else "invalid_request_error"
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, default_type), "message": message}}
