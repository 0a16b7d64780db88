"""Limits, all well above real use. docs/chatting.md lists them."""

from inference.errors import Refused
from webapp.replies.rows import sanitize_text

MAX_MESSAGE_CHARACTERS = 100_000
MAX_MESSAGES_PER_CONVERSATION = 10_000
MAX_REQUESTS_PER_MINUTE = 120  # that make a model work
MAX_CONCURRENT_REPLIES = 16
MAX_DRAFTS = 8
MAX_REPLY_TOKENS = 32_768
MAX_TITLE_CHARACTERS = 120

MAX_ATTACHMENTS_PER_MESSAGE = 5
MAX_ATTACHMENTS_PER_BRANCH = 20
MAX_ATTACHMENTS_PER_HOUR = 100
MAX_ATTACHMENT_CHARACTERS = 2_000_000

MAX_IMPORT_BYTES = 2**30  # of JSON, once unpacked
MAX_IMPORTED_MESSAGE_CHARACTERS = 2_000_000  # twice what a reply here can reach


def validate_text(text: object, label: str = "message") -> str:
    if not isinstance(text, str) or not text.strip():
        raise Refused(f"The {label} is empty.")
    if len(text) > MAX_MESSAGE_CHARACTERS:
        raise Refused(
            f"The {label} has {len(text):,} characters, and the limit is {MAX_MESSAGE_CHARACTERS:,}. Shorten it."
        )
    return sanitize_text(text)
