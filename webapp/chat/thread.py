"""The active branch, as HTML. A part's stamp changes whenever its HTML would, so a page is sent only what it lacks."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from django.template.loader import render_to_string

from webapp.accounts.models import User
from webapp.catalog.models import Deployment, Kind, LanguageModel
from webapp.chat.models import Attachment, Conversation, Message
from webapp.chat.tree import MessageTree

DEFAULT_MESSAGE_COUNT = 30  # until the user asks for earlier ones
SCORING_KINDS = (Kind.CAUSAL, Kind.GGUF, Kind.NGRAM)


@dataclass
class BranchMessage:
    message: Message
    siblings: list[int]
    has_token_view: bool = False
    attachment_names: Sequence[str] = ()

    @property
    def position(self) -> int:
        return self.siblings.index(self.message.pk) + 1

    @property
    def previous(self) -> int | None:
        return self.siblings[self.position - 2] if self.position > 1 else None

    @property
    def next(self) -> int | None:
        return self.siblings[self.position] if self.position < len(self.siblings) else None

    @property
    def stamp(self) -> str:
        message = self.message
        parts = message.pk, message.status, message.writer, len(self.siblings), message.shared, message.score is None
        return " ".join(map(str, parts))


class ActiveBranch:
    """The last `count` messages of the active branch. The constructor queries the database, and `render` does not."""

    def __init__(self, conversation: Conversation, count: int = DEFAULT_MESSAGE_COUNT) -> None:
        self.conversation, tree = conversation, MessageTree(conversation.pk)
        path = tree.get_path(conversation.leaf)
        messages = list(Message.objects.filter(pk__in=path[-count:]).order_by("pk"))
        self.drafts = (
            list(messages.pop().get_drafts().order_by("number")) if messages and messages[-1].comparing else []
        )
        scorable_ids = _find_scorable_ids(messages, conversation.owner, conversation.model_name)
        attachment_names = defaultdict(list)
        for message_id, name in (
            Attachment.objects.filter(message__in=messages).order_by("pk").values_list("message", "name")
        ):
            attachment_names[message_id].append(name)
        self.messages = [
            BranchMessage(
                message, tree.get_siblings(message.pk), message.pk in scorable_ids, attachment_names[message.pk]
            )
            for message in messages
        ]
        self.has_earlier = len(path) > count
        self.writing = [message.pk for message in messages + self.drafts if message.is_writing]
        running = Message.objects.filter(lease__gt=0, conversation=conversation, stop_requested=False)
        self.elsewhere = [pk for pk in running.values_list("pk", flat=True) if pk not in self.writing]

    def render(self, client_stamps: Collection[str] = ()) -> dict[str, Any]:
        """Each of its `parts` is a stamp and, unless the page has that stamp, its HTML."""
        parts = [
            _render_part(entry.stamp, client_stamps, "chat/_message.html", shown=entry, message=entry.message)
            for entry in self.messages
        ]
        if self.drafts:
            stamp = f"drafts {self.drafts[0].pk} {any(draft.error for draft in self.drafts)}"
            parts.append(_render_part(stamp, client_stamps, "chat/_drafts.html", drafts=self.drafts))
        return {
            "conversation": self.conversation.pk,
            "url": self.conversation.get_absolute_url(),
            "title": str(self.conversation),
            "parts": parts,
            "earlier": self.has_earlier,
            "writing": self.writing,
            "elsewhere": self.elsewhere,  # replies being written on other branches
        }


def _render_part(stamp: str, client_stamps: Collection[str], template: str, **context: Any) -> tuple[str, str]:
    return stamp, "" if stamp in client_stamps else render_to_string(template, context | {"stamp": stamp})


def _find_scorable_ids(messages: Sequence[Message], user: User, default_name: str = "") -> set[int]:
    """Return the ids of the replies whose model can give the token view, which one on another server cannot."""
    replies = [message for message in messages if message.role == Message.Role.ASSISTANT and not message.is_writing]
    names = {reply.model_name or default_name for reply in replies}
    kinds = dict(LanguageModel.objects.visible_to(user).filter(name__in=names).values_list("name", "kind"))
    deployments = Deployment.objects.visible_to(user).filter(name__in=names - kinds.keys())
    kinds.update(deployments.values_list("name", "live__model__kind"))
    return {reply.pk for reply in replies if kinds.get(reply.model_name or default_name) in SCORING_KINDS}


def render_final_state(message: Message, user: User) -> dict[str, str]:
    """Return the stamp and footer of a finished reply. Its text is not replaced, so that a selection survives."""
    siblings = Message.objects.filter(conversation=message.conversation_id, parent=message.parent_id)
    has_token_view = bool(_find_scorable_ids([message], user))
    entry = BranchMessage(message, sorted(siblings.values_list("pk", flat=True)), has_token_view)
    return {"stamp": entry.stamp, "footer": render_to_string("chat/_footer.html", {"shown": entry, "message": message})}
