"""The chat page's socket. Every request about a conversation is answered with the branch on show."""

import asyncio
from collections.abc import Callable
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from inference.errors import Refused
from webapp.accounts.models import User
from webapp.chat import actions, drafts, feedback, thread
from webapp.chat.generation_requests import ChatRequest
from webapp.chat.models import Conversation, Message
from webapp.replies import notifications, writing
from webapp.replies.database import run_in_database_thread
from webapp.replies.sockets import ReplyConsumer, Request, get_integer
from webapp.runtime import engine

SocketResponse = dict[str, Any]


class ChatConsumer(ReplyConsumer):
    model = Message
    slow_requests = ("tokens",)
    _topic = ""

    @property
    def user(self) -> User:
        return self.scope["user"]

    def get_visible_replies(self) -> QuerySet[Message]:
        return Message.objects.filter(owner=self.user)

    def serialize_final_state(self, row: Message) -> dict[str, Any]:
        return super().serialize_final_state(row) | thread.render_final_state(row, self.user)

    async def disconnect(self, code: int) -> None:
        notifications.unsubscribe(self._topic, self._notify_changed)
        await super().disconnect(code)

    async def on_view(self, request: Request) -> SocketResponse:
        pk = get_integer(request, "conversation")
        return await self._render_branch(
            await run_in_database_thread(lambda: _load_branch(actions.find_conversation(self.user, pk), request)),
            request,
        )

    async def on_tokens(self, request: Request) -> SocketResponse:
        from webapp.chat import token_view  # It brings pydantic, which start-up does without.

        name, query = await run_in_database_thread(
            token_view.build_query, self.user, get_integer(request, "conversation"), get_integer(request, "message")
        )
        [scored] = await engine.get_client().query_async(query)
        return {"model": name, "tokens": token_view.serialize_tokens(scored)}

    async def on_reveal(self, request: Request) -> SocketResponse:
        return await self._apply_action(request, actions.reveal_message)

    async def on_send(self, request: Request) -> SocketResponse:
        attachment_ids = [
            get_integer({"attachments": item}, "attachments") for item in _get_list(request, "attachments")
        ]
        return await self._start_generation(
            request, ChatRequest.send, request.get("text"), _get_optional_integer(request, "after"), attachment_ids
        )

    async def on_is_saved(self, request: Request) -> SocketResponse:
        """Say whether the request with this key arrived, for a page that was reloaded before it got the answer."""
        messages = self.get_visible_replies().filter(request=_get_request_key(request))
        return {"saved": await run_in_database_thread(messages.exists)}

    async def on_tool_results(self, request: Request) -> SocketResponse:
        return await self._start_generation(
            request, ChatRequest.send_tool_results, get_integer(request, "message"), _get_list(request, "results")
        )

    async def on_edit(self, request: Request) -> SocketResponse:
        return await self._start_generation(
            request, ChatRequest.edit, get_integer(request, "message"), request.get("text")
        )

    async def on_regenerate(self, request: Request) -> SocketResponse:
        return await self._start_generation(
            request, ChatRequest.regenerate, get_integer(request, "message"), bool(request.get("compare"))
        )

    async def on_continue(self, request: Request) -> SocketResponse:
        return await self._start_generation(request, ChatRequest.continue_reply, get_integer(request, "message"))

    async def on_fork(self, request: Request) -> SocketResponse:
        return await self._start_generation(
            request, ChatRequest.fork, get_integer(request, "message"), _get_text(request, "text")
        )

    async def on_switch(self, request: Request) -> SocketResponse:
        return await self._apply_action(request, actions.switch_branch)

    async def on_rate(self, request: Request) -> SocketResponse:
        return await self._apply_action(
            request, feedback.rate_reply, bool(request.get("liked")), _get_text(request, "comment")
        )

    async def on_rewrite(self, request: Request) -> SocketResponse:
        return await self._apply_action(request, feedback.rewrite_reply, request.get("text"), _get_request_key(request))

    async def on_pick(self, request: Request) -> SocketResponse:
        return await self._apply_action(request, feedback.choose_draft, request.get("share") is True)

    async def on_withdraw(self, request: Request) -> SocketResponse:
        return await self._apply_action(request, feedback.withdraw)

    async def _apply_action(self, request: Request, action: Callable[..., None], *arguments: Any) -> SocketResponse:
        def apply() -> thread.ActiveBranch:
            with actions.lock_conversation(self.user, get_integer(request, "conversation")) as conversation:
                action(conversation, get_integer(request, "message"), *arguments)
            return _load_branch(conversation, request)

        return await self._broadcast_branch(await run_in_database_thread(apply), request)

    async def _start_generation(self, request: Request, method: Callable[..., None], *arguments: Any) -> SocketResponse:
        chat = ChatRequest(
            self.user,
            _get_request_key(request),
            _get_optional_integer(request, "conversation"),
            _get_text(request, "model"),
        )

        def save() -> thread.ActiveBranch:
            if not chat.is_saved():
                method(chat, *arguments)
            return _load_branch(chat.conversation, request)

        branch = await run_in_database_thread(save)
        live_replies = [writing.start(reply, events) for reply, events in chat.replies]
        if chat.judge:
            scoring_task = notifications.start_background_task(drafts.select_best_draft(chat, chat.judge, live_replies))
            scoring_task.add_done_callback(lambda _: notifications.notify(_format_topic(chat.conversation.pk)))
        return await self._broadcast_branch(branch, request)

    async def _render_branch(self, branch: thread.ActiveBranch, request: Request) -> SocketResponse:
        self.allowed = set(branch.writing)
        notifications.unsubscribe(self._topic, self._notify_changed)
        self._topic = _format_topic(branch.conversation.pk)
        notifications.subscribe(self._topic, self._notify_changed)
        client_stamps = request.get("have")
        stamps = {stamp for stamp in client_stamps if isinstance(stamp, str)} if isinstance(client_stamps, list) else ()
        return await asyncio.to_thread(branch.render, stamps)

    async def _broadcast_branch(self, branch: thread.ActiveBranch, request: Request) -> SocketResponse:
        notifications.notify(_format_topic(branch.conversation.pk), skip=self._notify_changed)
        return await self._render_branch(branch, request)

    def _notify_changed(self) -> None:
        notifications.start_background_task(self.send_json({"changed": True}))


def _format_topic(conversation: int) -> str:
    return f"conversation {conversation}"


def _load_branch(conversation: Conversation, request: Request) -> thread.ActiveBranch:
    count = request.get("count")
    return thread.ActiveBranch(conversation, max(count if isinstance(count, int) else 0, thread.DEFAULT_MESSAGE_COUNT))


def _get_optional_integer(request: Request, name: str) -> int | None:
    return None if request.get(name) is None else get_integer(request, name)


def _get_text(request: Request, name: str) -> str:
    value = request.get(name, "")
    if not isinstance(value, str):
        raise Refused(f"The request needs text for {name}.")
    return value


def _get_list(request: Request, name: str) -> list[Any]:
    value = request.get(name, [])
    if not isinstance(value, list):
        raise Refused(f"The request needs a list for {name}.")
    return value


def _get_request_key(request: Request) -> UUID:
    try:
        return UUID(_get_text(request, "key"))
    except ValueError:
        raise Refused("The request needs a key of 32 hexadecimal digits.") from None
