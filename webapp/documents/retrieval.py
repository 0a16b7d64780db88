"""Adding passages to a request. Chat, the API, projects, evaluation and data generation all retrieve through this."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING

from inference.messages import Message, prepend_system_prompt
from inference.passages import Passage, find_last_user_index, get_passages, split_passages, with_passages
from webapp.documents.models import Collection
from webapp.documents.search import search_passages
from webapp.runtime import engine

if TYPE_CHECKING:
    from inference.protocol import Generate

PASSAGE_COUNT = 3
FOLLOW_UP_CHARACTERS = 30  # A shorter message, such as "And abroad?", is searched together with the one before it.
REPLY_SHARE = 0.25  # of the context, the most that is reserved for the reply
TEMPLATE_TOKENS = 256  # an allowance for what a chat template adds, when tokens are not counted
BYTES_PER_TOKEN = 3  # a cautious estimate, for a model on another server


def add_passages(
    request: "Generate", collection: Collection, *, context_length: int = 0
) -> "tuple[Generate, list[Passage]]":
    """Return `request` with the collection's best passages in its last user message, and those passages.

    They replace passages that were retrieved earlier, and follow the user's attachments. This blocks on the database
    and the engine, so call it outside a transaction and off the event loop.
    """
    if isinstance(request.prompt, str):
        return request, []
    attachments = [passage for passage in get_passages(request.prompt) if passage.is_attachment]
    retrieved = retrieve_passages(collection.pk, request.prompt, request.owner)
    return fit_passages(request, attachments + retrieved, context_length)


def retrieve_passages(collection_id: int, messages: Sequence[Message], owner: str = "") -> list[Passage]:
    results = search_passages(collection_id, build_query(messages), PASSAGE_COUNT, owner)
    return [result.passage.to_prompt_passage() for result in results]


def build_query(messages: Sequence[Message]) -> str:
    texts = [split_passages(message["content"])[1] for message in messages if message["role"] == "user"]
    is_follow_up = len(texts) > 1 and len(texts[-1]) < FOLLOW_UP_CHARACTERS
    return "\n".join(texts[-2:] if is_follow_up else texts[-1:])


def fit_passages(
    request: "Generate", passages: Sequence[Passage], context_length: int
) -> "tuple[Generate, list[Passage]]":
    """Add the longest prefix of `passages` that leaves space for a reply. A `context_length` of 0 is no limit."""
    assert not isinstance(request.prompt, str)
    messages, count = request.prompt, len(passages)
    max_prompt_tokens = context_length - min(request.sampling.max_tokens, int(REPLY_SHARE * context_length))

    def is_within_context(count: int) -> bool:
        return _is_within_limit(request, with_passages(messages, passages[:count]), max_prompt_tokens)

    if context_length and count and not is_within_context(count):
        count = bisect_left(range(1, count), True, key=lambda count: not is_within_context(count))
    return request.model_copy(update={"prompt": with_passages(messages, passages[:count])}), list(passages[:count])


def _is_within_limit(request: "Generate", messages: list[Message], max_tokens: int) -> bool:
    from inference.protocol import Count

    messages = prepend_system_prompt(messages, request.model.system_prompt)
    if request.truncate:  # The engine drops earlier turns, so only the system prompt and the last turn must fit.
        start = find_last_user_index(messages) or 0
        messages = [message for message in messages[:start] if message["role"] == "system"] + messages[start:]
    byte_count = len(repr([messages, request.tools]).encode())
    if byte_count + TEMPLATE_TOKENS <= max_tokens:  # No token is shorter than a byte.
        return True
    if request.model.kind not in ("causal", "gguf"):
        return byte_count / BYTES_PER_TOKEN + TEMPLATE_TOKENS <= max_tokens
    query = Count(model=request.model, prompt=messages, tools=request.tools, owner=request.owner)
    return engine.get_client().query(query) <= max_tokens
