"""Requests that make a model write. Each saves its rows in one transaction, and gives the streams to start."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.db import IntegrityError, transaction
from django.utils import timezone

from inference.errors import Busy, Refused
from inference.messages import Message as Turn
from inference.messages import make_assistant_message
from webapp.accounts import throttle
from webapp.accounts.models import User
from webapp.catalog.models import Kind, LanguageModel
from webapp.chat import actions, attachments, best_of, limits
from webapp.chat.context import build_context
from webapp.chat.models import Attachment, Conversation, Message
from webapp.chat.streaming import join_authors, stream_reply
from webapp.chat.tree import MessageTree
from webapp.replies.lengths import get_default_max_tokens
from webapp.replies.rows import make_lease_fields
from webapp.serving import routing
from webapp.serving.targets import Target

if TYPE_CHECKING:
    from inference.streams import Events

DEFAULT_DRAFT_COUNT = 3
CONTINUATION_TOKENS = 200  # a model with no chat template seldom ends by itself
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "repetition_penalty", "max_tokens", "stop")


def is_completion_model(model: LanguageModel) -> bool:
    return not model.info.get("chat_template", model.kind == Kind.ENDPOINT)


def count_request(user: User) -> None:
    message = f"You have made {limits.MAX_REQUESTS_PER_MINUTE} requests in a minute."
    throttle.count(f"chat {user.pk}", limit=limits.MAX_REQUESTS_PER_MINUTE, seconds=60, message=message)


@dataclass
class ChatRequest:
    """One generation request. After a call of one of its methods, `replies` holds the rows and streams to start."""

    user: User
    key: UUID  # the same when a request is sent again
    conversation_id: int | None
    model_name: str

    conversation: Conversation = field(init=False)
    replies: "list[tuple[Message, Events]]" = field(default_factory=list)
    context: list[Turn] = field(default_factory=list)
    judge: best_of.DraftReward | None = None  # the reward that is to choose among `replies`

    def send(self, text: str, after: int | None, attachment_ids: Sequence[int] = ()) -> None:
        """Add `text` after the message that the page ends with, so that a stale tab starts a branch of its own."""
        text = limits.validate_text(text)
        with self._open_transaction():
            if after is not None:
                _require_settled(actions.get_message(self.conversation, after))
            question = self._add_user_message(text, after)
            attachments.attach_to_message(question, attachment_ids)
            self._add_replies(question.pk)

    def send_tool_results(self, message: int, results: Sequence[object]) -> None:
        """Add the result that the user typed for each tool call of the reply `message`, and ask for the next reply."""
        texts = [limits.validate_text(result, "result") for result in results]
        with self._open_transaction():
            parent = self._get_reply(message)
            _require_settled(parent)
            if not texts or len(texts) != len(parent.tool_calls):
                raise Refused(f"The reply has {len(parent.tool_calls)} tool calls, and each needs one result.")
            for text in texts:
                parent = self.conversation.messages.create(
                    owner=self.user, role=Message.Role.TOOL, parent=parent, text=text
                )
            self._add_replies(parent.pk)

    def edit(self, message: int, text: str) -> None:
        text = limits.validate_text(text)
        with self._open_transaction():
            original = actions.get_message(self.conversation, message, Message.Role.USER)
            question = self._add_user_message(text, original.parent_id)
            attachments.copy_attachments(original, question)
            self._add_replies(question.pk)

    def regenerate(self, message: int, compare: bool = False) -> None:
        with self._open_transaction():
            self._add_replies(self._get_reply(message).parent_id, DEFAULT_DRAFT_COUNT if compare else 0)

    def fork(self, message: int, start: str) -> None:
        """A new reply beside `message` that begins with `start`."""
        start = limits.validate_text(start, "reply") if start.strip() else start
        with self._open_transaction():
            reply = self._get_reply(message)
            self._add_replies(reply.parent_id, 1, make_assistant_message(start, reply.reasoning), reply.author)

    def continue_reply(self, message: int) -> None:
        """A reply that has been shared must stay what annotators see, so it goes on as a new branch."""
        with self._open_transaction():
            reply = self._get_reply(message)
            if reply.shared:
                return self._add_replies(reply.parent_id, 1, reply.message, reply.author)
            if not reply.is_writing:
                self._check_capacity(1)
                first_author = reply.author if reply.text or reply.reasoning else ""
                fields = make_lease_fields() | self._describe_origin(first_author)
                vars(reply).update(fields)
                reply.save(update_fields=fields)
                self._load_context(reply.parent_id, MessageTree(self.conversation.pk))
                self._add_stream(reply, first_author)
            self._set_active_leaf(reply)

    def is_saved(self) -> bool:
        saved_messages = Message.objects.filter(request=self.key, owner=self.user).select_related("conversation")[:1]
        for message in saved_messages:
            self.conversation, self.replies, self.judge = message.conversation, [], None
        return bool(saved_messages)

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        self._route = routing.load_route(self.model_name, self.user)
        try:
            with transaction.atomic():
                count_request(self.user)  # on PostgreSQL this also lines up one person's requests
                if self.conversation_id is None:
                    self.conversation = Conversation.objects.create(owner=self.user)
                    yield
                else:
                    with actions.lock_conversation(self.user, self.conversation_id) as self.conversation:
                        yield
        except IntegrityError:
            if not self.is_saved():
                raise

    @cached_property
    def _target(self) -> Target:
        return self._route.choose_target(f"chat:{self.conversation.pk}")

    def _get_reply(self, message: int) -> Message:
        return actions.get_message(self.conversation, message, Message.Role.ASSISTANT)

    def _create_message(self, role: str, parent: int | None, **fields: Any) -> Message:
        return Message.objects.create(
            conversation=self.conversation, owner=self.user, role=role, parent_id=parent, request=self.key, **fields
        )

    def _add_user_message(self, text: str, parent: int | None) -> Message:
        self.conversation.title = self.conversation.title or actions.derive_title(text)
        return self._create_message(Message.Role.USER, parent, text=text)

    def _add_replies(
        self, parent: int | None, count: int = 0, start: Turn | None = None, first_author: str = ""
    ) -> None:
        """Create `count` replies to `parent`. If `count` is 0, the conversation's best-of-N setting decides.

        `start` is what they begin with, and `first_author` the model that wrote it.
        """
        settings, tree = self.conversation.settings, MessageTree(self.conversation.pk)
        if not count and settings.get("reward_model"):
            count, self.judge = settings["best_of"], best_of.build_reward(settings["reward_model"], self.user)
        count = count or 1
        self._check_capacity(count)
        if len(tree.parents) + count > limits.MAX_MESSAGES_PER_CONVERSATION:
            raise Refused(f"This chat has reached {limits.MAX_MESSAGES_PER_CONVERSATION:,} messages. Start a new one.")
        self._load_context(parent, tree)
        fields = self._describe_origin(first_author) | {"comparing": count > 1}
        if start:
            fields |= {"text": start["content"], "reasoning": start.get("reasoning_content", "")}
        for number in range(1, count + 1):
            reply = self._create_message(Message.Role.ASSISTANT, parent, number=number, **fields, **make_lease_fields())
            self._add_stream(reply, first_author)
        self._set_active_leaf(self.replies[0][0])

    def _load_context(self, parent: int | None, tree: MessageTree) -> None:
        self.context = build_context(self.conversation, parent, tree)
        branch_attachments = Attachment.objects.filter(message__in=tree.get_path(parent))
        self._attachment_ids = list(branch_attachments.values_list("pk", flat=True))
        if len(self._attachment_ids) > limits.MAX_ATTACHMENTS_PER_BRANCH:
            raise Refused(f"A chat can have {limits.MAX_ATTACHMENTS_PER_BRANCH} attachments. Start a new one.")

    def _describe_origin(self, first_author: str) -> dict[str, Any]:
        """Return the fields that say who writes a reply. One that two models wrote counts for no revision."""
        target = self._target
        author = join_authors(first_author, target.model.name)
        revision = target.revision if author == target.model.name else None
        return {
            "model_name": target.name,
            "answered_by": "" if author == target.name else author,
            "revision_id": revision.pk if revision else None,
        }

    def _check_capacity(self, count: int) -> None:
        if Message.objects.filter(lease__gt=0, owner=self.user).count() + count > limits.MAX_CONCURRENT_REPLIES:
            raise Busy(
                f"You can have {limits.MAX_CONCURRENT_REPLIES} replies written at once. Wait for one, or stop it."
            )

    def _add_stream(self, reply: Message, first_author: str) -> None:
        from inference.protocol import Generate, Sampling

        settings, target = self.conversation.settings, self._target
        max_tokens = CONTINUATION_TOKENS if is_completion_model(target.model) else get_default_max_tokens(target.model)
        sampling: dict[str, Any] = {"max_tokens": target.spec.request_defaults.get("max_tokens", max_tokens)}
        sampling |= {name: settings[name] for name in SAMPLING_FIELDS if name in settings}
        if settings.get("greedy") and not reply.comparing:  # greedy drafts would all be the same
            sampling["temperature"] = 0
        if "seed" in settings:
            sampling["seed"] = settings["seed"] + len(self.replies)
        prefill = [make_assistant_message(reply.text, reply.reasoning)] if reply.text or reply.reasoning else []
        request = Generate(
            model=target.spec,
            prompt=self.context + prefill,
            sampling=Sampling(**sampling),
            continue_last=bool(prefill),
            truncate=True,
            tools=target.revision.tools if target.revision else [],
            thinking=False if settings.get("no_thinking") else None,
            owner=str(self.user.pk),
        )
        self.replies.append((reply, stream_reply(reply, target, request, self._attachment_ids, first_author)))

    def _set_active_leaf(self, reply: Message) -> None:
        """Activate `reply`. Continuing a reply with its own model does not change the chat's selected model."""
        conversation = self.conversation
        is_continuation = bool(reply.text or reply.reasoning)
        model_name = conversation.model_name if is_continuation else self.model_name
        actions.update_conversation(
            conversation, leaf=reply.pk, title=conversation.title, model_name=model_name, updated=timezone.now()
        )


def _require_settled(parent: Message) -> None:
    if parent.is_writing or parent.comparing:
        raise Refused("Keep one of the drafts first." if parent.comparing else "Wait for the reply first.")
