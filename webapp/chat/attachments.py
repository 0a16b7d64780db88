"""Files attached to messages. Only their converted text is kept, in rows that are deleted with the chat."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import chain, zip_longest

from django.core.files.uploadedfile import UploadedFile
from django.utils import timezone

from inference.errors import Busy, NotFound, Refused
from inference.passages import ATTACHMENT_PREFIX, Passage
from webapp.accounts import throttle
from webapp.accounts.models import User
from webapp.chat import limits
from webapp.chat.models import Attachment, Message
from webapp.documents import fulltext
from webapp.documents.archives import clean_path
from webapp.documents.conversion.converter import Converter
from webapp.documents.conversion.formats import check_file
from webapp.documents.models import format_source

UNSENT_LIFETIME = timedelta(days=1)
MAX_CONCURRENT_CONVERSIONS = 2  # in one web process
CONVERSION_WAIT_SECONDS = 30
DEFAULT_CONTEXT_LENGTH = 8_192  # for a model that does not state its own
BYTES_PER_CONTEXT_TOKEN = 2  # so that attachments take about half of the context
MAX_PROMPT_BYTES = 60_000
MAX_SEARCHED_PASSAGES = 6

_conversion_slots = threading.BoundedSemaphore(MAX_CONCURRENT_CONVERSIONS)


def create_attachment(user: User, upload: UploadedFile) -> Attachment:
    """Convert an uploaded file. It belongs to no message until `attach_to_message`."""
    name = clean_path(upload.name or "")
    check_file(name, upload.size or 0)
    message = f"You have attached {limits.MAX_ATTACHMENTS_PER_HOUR} files in an hour."
    throttle.count(f"attach {user.pk}", limit=limits.MAX_ATTACHMENTS_PER_HOUR, seconds=3600, message=message)
    if not _conversion_slots.acquire(timeout=CONVERSION_WAIT_SECONDS):
        raise Busy("The server is converting other files. Try again in a moment.")
    try:
        with Converter() as converter:
            chunks = converter.convert(name, upload.read())
    finally:
        _conversion_slots.release()
    if sum(len(chunk.text) for chunk in chunks) > limits.MAX_ATTACHMENT_CHARACTERS:
        raise Refused(f"The file has more than the limit of {limits.MAX_ATTACHMENT_CHARACTERS:,} characters.")
    return Attachment.objects.create(owner=user, name=name, passages=[chunk._asdict() for chunk in chunks])


def attach_to_message(message: Message, attachment_ids: Sequence[int]) -> None:
    """Call it in the transaction that creates `message`."""
    if len(attachment_ids) > limits.MAX_ATTACHMENTS_PER_MESSAGE:
        raise Refused(f"A message can have {limits.MAX_ATTACHMENTS_PER_MESSAGE} attachments.")
    unsent = Attachment.objects.filter(owner=message.owner_id, message=None, pk__in=attachment_ids)
    if attachment_ids and unsent.update(message=message) != len(set(attachment_ids)):
        raise NotFound("An attachment has expired or was already sent. Attach the file again.")


def copy_attachments(original: Message, edited: Message) -> None:
    for attachment in original.attachments.all():
        edited.attachments.create(owner_id=attachment.owner_id, name=attachment.name, passages=attachment.passages)


def delete_unsent_attachments() -> None:
    expired = Attachment.objects.filter(message=None, created__lt=timezone.now() - UNSENT_LIFETIME)
    if expired.exists():  # so that an idle server never takes SQLite's write lock
        expired.delete()


def select_passages(attachments: Sequence[Attachment], query: str, context_length: int) -> list[Passage]:
    """Return each file in full if all fit. Otherwise return the passages that match `query` best, best first."""
    max_bytes = min((context_length or DEFAULT_CONTEXT_LENGTH) * BYTES_PER_CONTEXT_TOKEN, MAX_PROMPT_BYTES)
    full_texts = [Passage(format_text(attachment), ATTACHMENT_PREFIX + attachment.name) for attachment in attachments]
    if sum(len(passage.text.encode()) for passage in full_texts) <= max_bytes:
        return full_texts
    # The files take turns, so that a query without matches, such as "Summarize", gets the start of each.
    passages = list(filter(None, chain.from_iterable(zip_longest(*map(_list_passages, reversed(attachments))))))
    matches = fulltext.rank_texts([f"{passage.source} {passage.text}" for passage in passages], query)
    ranking = list(dict.fromkeys([*matches, *range(len(passages))]))
    return [
        replace(passages[index], source=ATTACHMENT_PREFIX + passages[index].source)
        for index in ranking[:MAX_SEARCHED_PASSAGES]
    ]


def _list_passages(attachment: Attachment) -> list[Passage]:
    return [Passage(entry["text"], format_source(attachment.name, entry["heading"])) for entry in attachment.passages]


def format_text(attachment: Attachment) -> str:
    """Return the file as Markdown."""
    paragraphs = []
    heading = ""
    for entry in attachment.passages:
        if entry["heading"] != heading:
            heading = entry["heading"]
            paragraphs.append(f"## {heading}")
        paragraphs.append(entry["text"])
    return "\n\n".join(paragraphs)
