"""The token view. A reply is scored when someone asks to see it, so that generating one costs nothing extra."""

import math
from bisect import bisect
from typing import Any

from inference.errors import Refused
from inference.messages import prepend_system_prompt
from inference.protocol import Continuation, Score, Scored
from webapp.accounts.models import User
from webapp.chat import actions
from webapp.chat.context import build_reply_context
from webapp.chat.generation_requests import count_request
from webapp.chat.models import Message
from webapp.serving import routing

TOP_LOGPROB_COUNT = 5
SHADES = (1, 2, 4, 8)  # in bits


def build_query(user: User, conversation_id: int, message: int) -> tuple[str, Score]:
    """Return the name of the model or deployment that scores the reply `message`, and the query."""
    conversation = actions.find_conversation(user, conversation_id)
    reply = actions.get_message(conversation, message, Message.Role.ASSISTANT)
    if not reply.text:
        raise Refused("This reply has no text.")
    target = routing.resolve(reply.model_name or conversation.model_name, user, routing_key=f"chat:{conversation.pk}")
    spec = target.spec
    count_request(user)
    context = build_reply_context(conversation, reply)
    first = bool(conversation.system_prompt)
    del context[first : first + reply.dropped_messages]
    item = Continuation(
        context=prepend_system_prompt(context, spec.system_prompt), text=reply.text, reasoning=reply.reasoning
    )
    return target.name, Score(model=spec, items=[item], logprobs=TOP_LOGPROB_COUNT, priority="chat", owner=str(user.pk))


def serialize_tokens(scored: Scored) -> list[dict[str, Any]]:
    tokens = []
    for token in scored.tokens:
        bits = min(-token.logprob / math.log(2), 999)
        top = [(text, math.exp(logprob)) for text, logprob in token.top]
        if token.text:  # the first bytes of a character have none
            tokens.append({"text": token.text, "bits": bits, "shade": bisect(SHADES, bits), "top": top})
    return tokens
