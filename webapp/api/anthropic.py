"""Anthropic's Messages API."""

from functools import partial
from typing import TYPE_CHECKING, Any

from django.http import HttpResponseBase

from webapp.accounts.models import User
from webapp.api.views import ApiRequest, build_json_response, require_api_key, run_parser
from webapp.runtime import engine

if TYPE_CHECKING:
    from inference.wire.anthropic.requests import CountTokensBody
    from inference.wire.requests import ChatBody


@require_api_key("POST")
async def create_message(request: ApiRequest, user: User) -> HttpResponseBase:
    from inference.wire.anthropic.replies import MessageWriter
    from inference.wire.anthropic.requests import MessagesBody
    from webapp.api import exchanges, streaming

    chat_json, body = await run_parser(request, partial(_parse_body, MessagesBody, request.body))
    exchange = await exchanges.start_exchange(request, body, lambda: chat_json)
    writer = MessageWriter(exchange.writer.head["id"].replace("chatcmpl-", "msg_"), exchange.describe_origin)
    if body.stream:
        return await streaming.create_stream_response(writer, exchange.stream_events())
    [completion] = await exchange.complete()
    return build_json_response(writer.build_response(completion))


@require_api_key("POST")
async def count_tokens(request: ApiRequest, user: User) -> HttpResponseBase:
    from inference.messages import prepend_system_prompt
    from inference.protocol import Count
    from inference.wire.anthropic.requests import CountTokensBody
    from webapp.api import serving

    _, body = await run_parser(request, partial(_parse_body, CountTokensBody, request.body))
    messages: Any = body.messages
    tools: Any = body.tools
    spec = (await serving.resolve_target(request.caller, body.model, messages)).spec
    query = Count(
        model=spec, prompt=prepend_system_prompt(messages, spec.system_prompt), tools=tools, owner=str(user.pk)
    )
    return build_json_response({"input_tokens": await engine.get_client().query_async(query)})


def _parse_body(shape: "type[CountTokensBody]", raw: bytes) -> "tuple[dict[str, Any], ChatBody]":
    """Return the equivalent chat completion request, as JSON and validated."""
    from inference.wire import requests, translation

    chat_json = requests.read(shape, raw).to_chat_body()
    return chat_json, translation.validate_chat_body(chat_json)
