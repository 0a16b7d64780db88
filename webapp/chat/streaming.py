"""The event stream of one reply: attachments are searched, the target answers, and the row records what it read."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import asdict
from typing import TYPE_CHECKING

from channels.db import database_sync_to_async

from inference.errors import ContextFull
from inference.passages import Passage
from webapp.chat import attachments
from webapp.chat.models import Attachment, Message
from webapp.documents.retrieval import build_query, fit_passages
from webapp.replies.database import run_in_database_thread
from webapp.serving.targets import Target

if TYPE_CHECKING:
    from inference.protocol import Generate
    from inference.streams import Events

AUTHOR_SEPARATOR = " + "


async def stream_reply(
    reply: Message, target: Target, request: "Generate", attachment_ids: Sequence[int], first_author: str
) -> "Events":
    """`first_author` wrote the text that `reply` starts with, if it has any."""
    from webapp.serving.generation import Generation

    attached_passages: list[Passage] = []
    if attachment_ids:
        add_attachments = database_sync_to_async(_add_attachments, thread_sensitive=False)
        request, attached_passages = await add_attachments(request, target, attachment_ids)
    generation = Generation(target, [request])
    is_first_event = True
    async with aclosing(generation.stream()) as events:
        async for event in events:
            if is_first_event:
                is_first_event = False
                passages = generation.passages or attached_passages
                author = join_authors(first_author, generation.model_name)
                await _save_provenance(reply, [asdict(passage) for passage in passages], author)
            yield event


def join_authors(first_author: str, model_name: str) -> str:
    """Return who wrote a reply that `first_author` began and `model_name` continues, such as "a + b"."""
    names = dict.fromkeys([*filter(None, first_author.split(AUTHOR_SEPARATOR)), model_name])
    return AUTHOR_SEPARATOR.join(names)


def _add_attachments(
    request: "Generate", target: Target, attachment_ids: Sequence[int]
) -> "tuple[Generate, list[Passage]]":
    assert not isinstance(request.prompt, str)
    context_length = target.model.info.get("context_length", 0)
    rows = list(Attachment.objects.filter(pk__in=attachment_ids).order_by("pk"))
    passages = attachments.select_passages(rows, build_query(request.prompt), context_length)
    fitted_request, fitted_passages = fit_passages(request, passages, context_length)
    if passages and not fitted_passages:
        raise ContextFull(f"The message leaves no space for its attachments in the context of {target.name}.")
    return fitted_request, fitted_passages


async def _save_provenance(reply: Message, passages: list[dict[str, str]], author: str) -> None:
    if passages != reply.passages or author != reply.author:
        row = Message.objects.filter(pk=reply.pk, writer=reply.writer)
        await run_in_database_thread(lambda: row.update(passages=passages, answered_by=author))
