"""How long a reply may be when nobody says."""

from webapp.catalog.models import Kind, LanguageModel

ANSWER_TOKENS, REASONING_TOKENS = 2048, 8192
ENDPOINT_TOKENS = 4096  # Its model may think without saying so, and some services refuse a higher limit.


def get_default_max_tokens(model: LanguageModel) -> int:
    """Return the default max_tokens for model. Reasoning tokens count against the limit."""
    if model.info.get("reasoning"):
        return REASONING_TOKENS
    return ENDPOINT_TOKENS if model.kind == Kind.ENDPOINT else ANSWER_TOKENS
