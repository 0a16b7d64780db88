"""The job that imports an export. Its progress, result and errors hold nothing of a chat, since admins see them."""

import hashlib
import re
import shutil
import tempfile
import uuid
import zipfile
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from django.db import connection
from django.utils import timezone

from inference.errors import Refused
from webapp.chat import actions, limits
from webapp.chat.forms import clean_imported_settings
from webapp.chat.models import Attachment, Conversation, Message
from webapp.chat.transfer import sources, uploads
from webapp.chat.transfer.options import ChatImportJob
from webapp.datasets.formats import json_files
from webapp.datasets.formats.base import Skipped
from webapp.datasets.formats.streams import open_text
from webapp.jobs.run import Run
from webapp.replies.rows import Status
from webapp.storage import files

MEMBER = re.compile(r"(?:^|/)(?:conversations(?:-\d+)?\.json|chats\.jsonl|[\w-]*chats?-export[\w-]*\.json)$")
BATCH_CHARACTERS = 200_000  # in one transaction, which keeps every other writer of SQLite waiting
ROW_CHARACTERS = 1_000  # what saving a row costs beside its text
MAX_REPORTED_REASONS = 20
MAX_LEADING_SKIPS = 1000  # then it is some other kind of file
IMPORTED_STATUSES = {status: status for status in Status.values} | {Status.WRITING: Status.INTERRUPTED}


def run(run: Run) -> dict[str, Any]:
    """Safe to run again, since it goes on after the last batch that was saved."""
    key = run.get_options(ChatImportJob).file
    path = files.get_local_path(key)  # Outside the `try`: if storage is unavailable, the upload must stay.
    try:
        result = _import(run, path)
    except Refused:
        files.delete(key)
        raise
    files.delete(key)
    return result


@dataclass
class _Counts:
    added: int = 0
    known: int = 0
    skipped: int = 0
    reasons: list[str] = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.added + self.known + self.skipped


def _import(run: Run, path: Path) -> dict[str, Any]:
    owner, counts = run.job.user_id or 0, _Counts(**run.state.get("counts", {}))
    batch: dict[str, sources.Chat] = {}  # by fingerprint

    def save() -> None:
        """In one transaction, or in several if the last chat is larger than a batch."""
        while True:
            with run.open_fenced_transaction():
                for fingerprint in [key for key, chat in batch.items() if _save_batch(owner, chat, key)]:
                    del batch[fingerprint]
                if not batch:
                    return run.save(counts=asdict(counts))

    size = 0
    try:
        for chat in islice(read(path, lambda fraction: run.report_progress(fraction, 1)), counts.total, None):
            if isinstance(chat, str):
                counts.skipped += 1
                if counts.skipped <= MAX_REPORTED_REASONS:
                    counts.reasons.append(f"Chat {counts.total} was skipped: {chat}.")
                if counts.skipped == counts.total == MAX_LEADING_SKIPS:
                    break
            elif (fingerprint := _compute_fingerprint(chat)) in batch or _is_duplicate(owner, chat, fingerprint):
                counts.known += 1
            else:
                batch[fingerprint] = chat
                counts.added += 1
                size += 3 * ROW_CHARACTERS + sum(map(_estimate_cost, chat.nodes.values()))
                if size >= BATCH_CHARACTERS:
                    save()
                    size = 0
    except Refused as error:
        save()
        raise Refused(
            f"{error} Chats imported before that: {counts.added:,}." if counts.added else str(error)
        ) from None
    save()
    if not counts.added and not counts.known:
        raise Refused(" ".join(["The file holds no chats that can be imported.", *counts.reasons[:1]]))
    return asdict(counts)


def read(path: Path, progress: Callable[[float], None] = lambda fraction: None) -> Iterator[sources.Chat | str]:
    """Each conversation of a JSON or ZIP file, or the reason why it cannot be read."""

    def advance(before: float, share: float, fraction: float) -> None:
        progress(before + share * fraction)

    for file, before, share in _unpack_members(path) if zipfile.is_zipfile(path) else [(path, 0.0, 1.0)]:
        with open_text(file, "The file", partial(advance, before, share)) as text:
            # One flawed character does not cost a whole chat: `sources` mends it.
            for item in json_files.read_values(text, named_lines=file.suffix == ".jsonl", check=lambda *row: row):
                try:
                    yield item.reason if isinstance(item, Skipped) else sources.read(item[1])
                except Refused as error:
                    yield str(error)


def _unpack_members(path: Path) -> Iterator[tuple[Path, float, float]]:
    """The files of chats, one at a time, each with the part of the work before it and its own part."""
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as directory:
            members = [archive.getinfo(name) for name in sorted(set(archive.namelist())) if MEMBER.search(name)]
            if not members:
                raise Refused("The ZIP file has no conversations.json or chats.jsonl in it.")
            total, done = sum(member.file_size for member in members) or 1, 0
            uploads.check_size(total)  # zipfile gives no more than a member's stated size
            for member in members:
                file = Path(directory, "chats" + Path(member.filename).suffix)
                with archive.open(member) as packed, file.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
                yield file, done / total, member.file_size / total
                done += member.file_size
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise Refused("The ZIP file is damaged or has a password. Unpack it, and import its JSON file.") from None


def _estimate_cost(node: sources.Node) -> int:
    passages = [*node.details.get("passages", ()), *(entry for file in node.attachments for entry in file["passages"])]
    return ROW_CHARACTERS + len(node.text) + len(node.reasoning) + sum(len(passage["text"]) for passage in passages)


def _compute_fingerprint(chat: sources.Chat) -> str:
    content = [chat.title, chat.created, [(node.role, node.text) for node in chat.nodes.values()]]
    return hashlib.sha256(orjson.dumps(content if chat.nodes else [*content, chat.system_prompt])).hexdigest()


def _is_duplicate(owner: int, chat: sources.Chat, fingerprint: str) -> bool:
    """Whether it was imported before, or a chat begun at the same moment holds all of it, as its original does."""
    conversations = Conversation.objects.filter(owner=owner)
    if conversations.filter(fingerprint=fingerprint).exists():
        return True
    for pk in conversations.filter(created=chat.created).values_list("pk", flat=True)[:20] if chat.created else ():
        texts = sorted(Message.objects.filter(conversation=pk).values_list("text", flat=True))
        positions = ((node.text, bisect_left(texts, node.text)) for node in chat.nodes.values())
        # A reply may have been continued since the export.
        if len(texts) >= len(chat.nodes) and all(
            index < len(texts) and texts[index].startswith(text) for text, index in positions
        ):
            return True
    return False


def _save_batch(owner: int, chat: sources.Chat, fingerprint: str) -> bool:
    """Save about one batch of the chat's messages, after those that it has already. Gives whether it is whole now."""
    unfinished = f"part {fingerprint[:48]}"
    conversation = Conversation.objects.filter(owner=owner, fingerprint=unfinished).first()
    saved = (
        conversation.messages.filter(request=None).order_by("pk").values_list("pk", flat=True) if conversation else ()
    )
    ids = dict(zip(chat.nodes, saved, strict=False))
    conversation = conversation or _create_conversation(owner, chat)
    nodes, size = {}, 0
    for name, node in islice(chat.nodes.items(), len(ids), None):
        nodes[name], size = node, size + _estimate_cost(node)
        if size >= BATCH_CHARACTERS:
            break
    messages = Message.objects.bulk_create(_build_message(conversation, node) for node in nodes.values())
    ids |= {name: message.pk for name, message in zip(nodes, messages, strict=True)}
    Attachment.objects.bulk_create(
        Attachment(owner_id=owner, message_id=ids[name], **fields)
        for name, node in nodes.items()
        for fields in node.attachments
    )
    with connection.cursor() as cursor:
        cursor.executemany(
            f"UPDATE {Message._meta.db_table} SET parent_id = %s WHERE id = %s",
            [(ids[node.parent], ids[name]) for name, node in nodes.items() if node.parent is not None],
        )
    if len(ids) < len(chat.nodes):
        actions.update_conversation(conversation, fingerprint=unfinished, leaf=messages[-1].pk)
        return False
    _restore_requests(chat, ids)
    actions.update_conversation(conversation, fingerprint=fingerprint)
    if chat.current in ids:
        actions.select_leaf(conversation, ids[chat.current])
    return True


def _restore_requests(chat: sources.Chat, ids: dict[str, int]) -> None:
    """Give a request key to each reply that the user wrote, and one to each group of drafts that awaits a choice."""
    drafts = defaultdict(list)  # by their parent and group
    for name, node in chat.nodes.items():
        if node.draft_group:
            drafts[node.parent, node.draft_group].append(ids[name])
        elif node.written_by_user:
            Message.objects.filter(pk=ids[name]).update(request=uuid.uuid4())
    for draft_ids in drafts.values():
        key = uuid.uuid4()
        for number, pk in enumerate(draft_ids, 1):
            Message.objects.filter(pk=pk).update(request=key, number=number, comparing=True)


def _create_conversation(owner: int, chat: sources.Chat) -> Conversation:
    created = chat.created or timezone.now()
    title = " ".join(chat.title.split()) or actions.derive_title(next((node.text for node in chat.nodes.values()), ""))
    return Conversation.objects.create(
        owner_id=owner,
        title=title[: limits.MAX_TITLE_CHARACTERS],
        pinned=chat.pinned,
        system_prompt=chat.system_prompt[: limits.MAX_MESSAGE_CHARACTERS],
        settings=clean_imported_settings(chat.settings) if chat.settings else {},
        model_name=chat.model[:100],
        created=created,
        updated=chat.updated or created,
    )


def _build_message(conversation: Conversation, node: sources.Node) -> Message:
    return Message(
        conversation=conversation,
        owner_id=conversation.owner_id,
        role=node.role,
        text=node.text,
        reasoning=node.reasoning,
        tool_calls=node.tool_calls,
        model_name=node.model[:100] if node.role == Message.Role.ASSISTANT else "",
        status=IMPORTED_STATUSES.get(node.status, Status.DONE),
        created=node.created or conversation.created,
        **node.details,
    )
