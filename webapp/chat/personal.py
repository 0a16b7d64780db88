"""A user's chats as part of their own data."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.db import transaction

from inference.errors import Refused
from webapp.accounts.models import User
from webapp.chat import search_index
from webapp.chat.models import Attachment, Conversation
from webapp.chat.transfer import exporting, uploads
from webapp.chat.transfer.options import ChatImportJob
from webapp.datasets import sharing
from webapp.jobs import actions as jobs
from webapp.storage import files


def export(user: User) -> Iterator[dict[str, Any]]:
    return exporting.as_values(Conversation.objects.filter(owner=user))


def erase(user: User) -> None:
    for job in uploads.list_import_jobs(user):
        with suppress(Refused):  # It has ended.
            jobs.cancel(job)
        files.delete(job.get_options(ChatImportJob).file)
    conversations = Conversation.objects.filter(owner=user)
    while batch := list(conversations.values_list("pk", flat=True)[:100]):
        with transaction.atomic():
            conversations.filter(pk__in=batch).delete()
    Attachment.objects.filter(owner=user).delete()  # those that were never sent
    sharing.withdraw_all(user, "chat:")
    for index in search_index.INDEXES:
        index.purge()
