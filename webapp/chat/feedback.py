"""Sharing an exchange for annotation and datasets. Call these inside `actions.lock_conversation`."""

from uuid import UUID

from inference.errors import Refused
from training.records import Record, Response
from webapp.chat import actions, drafts, limits
from webapp.chat.context import build_reply_context
from webapp.chat.models import Conversation, Message
from webapp.datasets import sharing
from webapp.replies.rows import Status, sanitize_text

Kind = sharing.Kind
MAX_COMMENT_CHARACTERS = 2_000


def rate_reply(conversation: Conversation, message: int, liked: bool, comment: str = "") -> None:
    reply = _get_finished_reply(conversation, message)
    if not reply.has_answer:
        raise Refused("This reply has no text to share.")
    if len(comment) > MAX_COMMENT_CHARACTERS:
        raise Refused(f"A comment can have {MAX_COMMENT_CHARACTERS:,} characters.")
    kind = Kind.LIKED if liked else Kind.DISLIKED
    _share_exchange(conversation, reply, kind, [_to_response(reply, bad=not liked)], sanitize_text(comment))


def rewrite_reply(conversation: Conversation, message: int, text: str, key: UUID) -> None:
    """The person's own answer becomes a branch beside the model's, and is shared as the better of the two."""
    original, text = _get_finished_reply(conversation, message), limits.validate_text(text, "answer")
    if conversation.messages.filter(request=key).exists():
        return
    if text.strip() == original.text.strip():
        raise Refused("That is the same answer. Change it first.")
    better = conversation.messages.create(
        owner_id=conversation.owner_id,
        parent_id=original.parent_id,
        role=original.role,
        text=text,
        request=key,
        passages=original.passages,
    )
    actions.update_conversation(conversation, leaf=better.pk)
    worse = [_to_response(original, rank=1)] if original.has_answer else []
    _share_exchange(conversation, better, Kind.REWRITTEN, [_to_response(better), *worse])


def choose_draft(conversation: Conversation, message: int, share: bool) -> None:
    best = _get_finished_reply(conversation, message)
    if not best.comparing:
        return
    if share:
        finished = best.get_drafts().filter(status__in=drafts.FINISHED_STATUSES).order_by("number")
        alternatives = [
            draft for draft in finished if draft.has_answer and _to_response(draft).answer != _to_response(best).answer
        ]
        if not alternatives or not best.has_answer:
            raise Refused("There is no other finished draft that differs from this one, so there is nothing to share.")
        _share_exchange(
            conversation,
            best,
            Kind.PICKED,
            [_to_response(best), *(_to_response(other, rank=1) for other in alternatives)],
        )
    drafts.select_draft(conversation, best)


def withdraw(conversation: Conversation, message: int) -> None:
    sharing.withdraw(
        conversation.owner, actions.format_origin(conversation.pk, actions.get_message(conversation, message).pk)
    )
    conversation.messages.filter(pk=message).update(shared="")


def _get_finished_reply(conversation: Conversation, message: int) -> Message:
    reply = actions.get_message(conversation, message, Message.Role.ASSISTANT)
    if reply.is_writing:
        raise Refused("Wait for the reply first.")
    return reply


def _to_response(reply: Message, rank: int = 0, bad: bool = False) -> Response:
    complete = reply.status == Status.DONE
    return Response(reply.text, rank, complete, reply.author, bad, reply.reasoning, reply.tool_calls)


def _share_exchange(
    conversation: Conversation, reply: Message, kind: str, responses: list[Response], comment: str = ""
) -> None:
    # A rewrite has no revision, so the tools are those of the newest reply to the same message.
    replies = conversation.messages.filter(parent=reply.parent_id, revision__isnull=False).order_by("-pk")
    revision = reply.revision if reply.model_name else getattr(replies.first(), "revision", None)
    record = Record(build_reply_context(conversation, reply), responses, tools=revision.tools if revision else [])
    sharing.share(conversation.owner, kind, actions.format_origin(conversation.pk, reply.pk), record, comment=comment)
    Message.objects.filter(pk=reply.pk).update(shared=kind)
