from django.db import models
from django.urls import reverse
from django.utils import timezone

from inference.messages import Message as Turn
from inference.passages import ATTACHMENT_PREFIX, Passage
from webapp.accounts.models import User
from webapp.chat.limits import MAX_TITLE_CHARACTERS
from webapp.replies.rows import Reply


class Conversation(models.Model):
    owner = models.ForeignKey(User, models.CASCADE, related_name="+", db_index=False)
    title = models.CharField(max_length=MAX_TITLE_CHARACTERS, blank=True)
    pinned = models.BooleanField(default=False)
    # Models are named and not pointed to, so that deleting one neither changes a chat nor tells of it.
    model_name = models.CharField(max_length=100, blank=True)
    system_prompt = models.TextField(blank=True)
    settings = models.JSONField(default=dict)  # the fields of forms.SettingsForm that were filled in
    leaf = models.BigIntegerField(null=True)  # the last message of the branch on show
    fingerprint = models.CharField(max_length=64, blank=True)  # of an imported one, so that it comes in once
    created = models.DateTimeField(default=timezone.now)
    updated = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [
            models.Index(fields=["owner", "-pinned", "-updated", "-id"], name="conversation_list"),
            models.Index(fields=["fingerprint", "owner"], name="conversation_imported"),
            models.Index(fields=["owner", "created"], name="conversation_created"),
        ]

    def __str__(self) -> str:
        return self.title or "New chat"

    def get_absolute_url(self) -> str:
        return reverse("chat:conversation", args=[self.pk])


class Message(Reply):
    """A node of a conversation's tree. Its id is greater than its parent's.

    A migration that rebuilds this table or Conversation's must uninstall `search_index` first and install it after.
    """

    class Role(models.TextChoices):
        USER = "user"
        ASSISTANT = "assistant"
        TOOL = "tool"  # the result of one call of the reply above it, as the user typed it

    conversation = models.ForeignKey(Conversation, models.CASCADE, related_name="messages")
    owner = models.ForeignKey(User, models.DO_NOTHING, related_name="+", db_index=False)  # for the search index
    parent = models.ForeignKey("self", models.DO_NOTHING, null=True, related_name="+")
    role = models.CharField(max_length=10, choices=Role)
    model_name = models.CharField(max_length=100, blank=True)  # a model or a deployment; empty if the user wrote it
    answered_by = models.TextField(blank=True)  # the model or models that wrote it, if that is not `model_name`
    revision = models.ForeignKey("catalog.Revision", models.SET_NULL, null=True, related_name="+")
    passages = models.JSONField(default=list)  # those that the model read, as the fields of `Passage`
    selected = models.DateTimeField(null=True)  # when the user last switched to the branch that ends here
    created = models.DateTimeField(default=timezone.now)

    request = models.UUIDField(null=True)  # the browser's name for the request that made it
    number = models.PositiveSmallIntegerField(default=0)  # among that request's replies, from 1
    comparing = models.BooleanField(default=False)  # one of several drafts, of which none has been kept yet
    score = models.FloatField(null=True)  # from a reward model
    shared = models.CharField(max_length=20, blank=True)  # the kind of its SharedExchange

    class Meta(Reply.Meta):
        constraints = [models.UniqueConstraint(fields=["request", "number"], name="message_saved_once")]

    def __str__(self) -> str:
        return f"message {self.pk}"

    @property
    def author(self) -> str:
        return self.answered_by or self.model_name

    @property
    def message(self) -> Turn:
        return Turn(role="tool", content=self.text) if self.role == self.Role.TOOL else super().message

    def get_passages(self) -> list[Passage]:
        return [Passage(**fields) for fields in self.passages]

    @property
    def attachment_names(self) -> list[str]:
        """The attached files from which the model read for this reply."""
        sources = [passage.source for passage in self.get_passages() if passage.is_attachment]
        return list(dict.fromkeys(source.removeprefix(ATTACHMENT_PREFIX).partition(" > ")[0] for source in sources))

    @property
    def has_answer(self) -> bool:
        return bool(self.text.strip() or self.tool_calls)

    @property
    def can_be_rated(self) -> bool:
        return self.has_answer and self.shared not in ("rewritten", "picked")

    def get_drafts(self) -> "models.QuerySet[Message]":
        """The replies that were asked for together with this one."""
        return Message.objects.filter(request=self.request, number__gt=0, conversation=self.conversation_id)


class Attachment(models.Model):
    """The text of a file that a user attached to a message."""

    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    message = models.ForeignKey(Message, models.CASCADE, null=True, related_name="attachments")  # None until it is sent
    name = models.TextField()
    passages = models.JSONField()  # each has a "heading" and a "text"
    created = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name
