"""Creating a response of OpenAI's Responses API. `openai/responses.py` reads and deletes stored ones."""

from functools import partial
from typing import Any

from channels.db import database_sync_to_async
from django.conf import settings
from django.http import HttpResponseBase

from inference.errors import ContextFull, NotFound
from webapp.accounts.models import User
from webapp.api.models import StoredCompletion
from webapp.api.views import ApiRequest, build_json_response, require_api_key, run_parser

# The key of a stored request that holds the response's `settings`, and its `conversation`: the messages without
# `instructions` or what a deployment added, neither of which carries over to a later response.
STATE_KEY = "response"


@require_api_key("POST")
async def create_response(request: ApiRequest, user: User) -> HttpResponseBase:
    from inference.wire import requests, translation
    from inference.wire.responses.replies import ResponseWriter
    from inference.wire.responses.requests import ResponsesBody
    from webapp.api import exchanges, streaming

    body = await run_parser(request, partial(requests.read, ResponsesBody, request.body))
    conversation = body.convert_input()
    if body.previous_response_id:
        conversation = await database_sync_to_async(_load_history)(user, body.previous_response_id) + conversation
    chat_json, echoed = body.to_chat_body(conversation), body.describe_settings()
    chat_body = await run_parser(request, partial(translation.validate_chat_body, chat_json))
    stored_body = chat_json | {STATE_KEY: {"settings": echoed, "conversation": conversation}}
    exchange = await exchanges.start_exchange(
        request, chat_body, lambda: stored_body, truncate=body.truncation == "auto"
    )
    head = exchange.writer.head
    writer = ResponseWriter(to_response_id(head["id"]), head["created"], echoed, exchange.describe_origin)
    if body.stream:
        return await streaming.create_stream_response(writer, exchange.stream_events())
    [completion] = await exchange.complete()
    return build_json_response(writer.build_response(completion))


def to_response_id(completion_id: str) -> str:
    return completion_id.replace("chatcmpl-", "resp_")


def find_response(user: User, response_id: str) -> tuple[StoredCompletion, dict[str, Any]]:
    """Return the stored completion of one of `user`'s responses, with the value under STATE_KEY."""
    stored = StoredCompletion.objects.filter(user=user, public_id=response_id.replace("resp_", "chatcmpl-")).first()
    state = stored.request.get(STATE_KEY) if stored else None
    if stored is None or state is None:
        raise NotFound(
            f"There is no stored response with the id {response_id[:100]}. A response is stored, and can be a "
            "'previous_response_id', only if its request had 'store' set to true."
        )
    return stored, state


def _load_history(user: User, response_id: str) -> list[dict[str, Any]]:
    stored, state = find_response(user, response_id.replace("\0", ""))
    answer = {key: value for key, value in stored.completion["choices"][0]["message"].items() if key != "refusal"}
    if stored.size > 2 * settings.DATA_UPLOAD_MAX_MEMORY_SIZE:  # It holds the conversation twice.
        raise ContextFull(f"The conversation of {response_id} is larger than a request may be. Start a new one.")
    return [*state["conversation"], answer]
