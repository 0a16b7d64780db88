"""What the protocols that are translated to chat completions share."""

from typing import Any

from pydantic import ConfigDict, ValidationError

from inference.protocol import Frozen
from inference.wire.errors import from_validation
from inference.wire.requests import ChatBody


class Lenient(Frozen):
    """Clients add keys that cannot change an answer, such as `cache_control`."""

    model_config = ConfigDict(extra="ignore")


def validate_chat_body(body: dict[str, Any]) -> ChatBody:
    """Apply the limits of /v1/chat/completions to a translated `body`."""
    try:
        return ChatBody.model_validate(body)
    except ValidationError as error:
        raise from_validation(error) from None
