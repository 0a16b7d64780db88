from functools import cached_property

from django.db import models
from django.urls import reverse
from django.utils import timezone

from inference.messages import Message, make_assistant_message
from webapp.accounts.models import User
from webapp.catalog.models import LanguageModel, Revision
from webapp.replies.rows import Reply, Status


class VoteSource(models.TextChoices):
    """Judgments of different sources are never pooled."""

    BLIND = "blind", "Blind votes"
    NAMED = "named", "Named votes"
    ANNOTATORS = "annotators", "Annotators' rankings"


class Choice(models.TextChoices):
    A = "a", "A is better"
    B = "b", "B is better"
    TIE = "tie", "Tie"
    BOTH_BAD = "both_bad", "Both are bad"


class ExclusionReason(models.TextChoices):
    """Why a battle is on no leaderboard."""

    FAILED = "failed", "an answer failed"
    STOPPED = "stopped", "the answers were stopped"
    CUT_OFF = "cut_off", "an answer was cut off at the length limit"
    NAMED = "named", "an answer gave away its model"


class Match(models.Model):
    """While it is open, everybody's blind battles may set `model` against its baseline."""

    model = models.OneToOneField(LanguageModel, models.CASCADE, related_name="match")
    baseline = models.ForeignKey(LanguageModel, models.CASCADE, null=True, related_name="+")  # None: the parent
    margin = models.FloatField(default=0)  # by how much the win rate may trail the baseline's and be "no worse"
    is_open = models.BooleanField(default=True)  # An ended match stays, to keep its baseline and margin.
    opened = models.DateTimeField(default=timezone.now)

    class Meta:
        verbose_name = "blind match"
        verbose_name_plural = "blind matches"

    def __str__(self) -> str:
        return f"the match of {self.model}"

    def get_absolute_url(self) -> str:
        return f"{reverse('arena:arena')}?match={self.pk}"

    @property
    def opponent(self) -> LanguageModel | None:
        return self.baseline or self.model.parent


class Battle(models.Model):
    """One person's conversation with two models. It is private, and goes with their account."""

    user = models.ForeignKey(User, models.CASCADE, related_name="battles")
    a = models.ForeignKey(LanguageModel, models.PROTECT, related_name="+")
    b = models.ForeignKey(LanguageModel, models.PROTECT, related_name="+")
    # Where a side was named by a deployment, the revision whose settings its model answers with.
    a_revision = models.ForeignKey(Revision, models.SET_NULL, null=True, related_name="+")
    b_revision = models.ForeignKey(Revision, models.SET_NULL, null=True, related_name="+")
    blind = models.BooleanField()
    match = models.ForeignKey(Match, models.SET_NULL, null=True, related_name="+")  # if the person asked for it
    title = models.CharField(max_length=80)
    over = models.BooleanField(default=False)
    created = models.DateTimeField(default=timezone.now)

    class Meta:
        verbose_name = "arena battle"
        indexes = [models.Index(fields=["user", "-id"])]

    def __str__(self) -> str:
        return f"number {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("arena:battle", args=[self.pk])

    @property
    def revealed(self) -> bool:
        return self.over or not self.blind

    @cached_property
    def history(self) -> list["Turn"]:
        return list(self.turns.prefetch_related("answers"))

    @property
    def answered(self) -> list["Turn"]:
        """The turns that a vote is about, and that the models remember. One that failed or was stopped is left out."""
        return [turn for turn in self.history if not turn.exclusion_reason]

    @property
    def is_writing(self) -> bool:
        return any(Status.WRITING in turn.statuses for turn in self.history)

    @property
    def failure_reason(self) -> ExclusionReason | None:
        """Why there is nothing to vote on, if there is not."""
        return None if self.answered or not self.history else self.history[-1].exclusion_reason

    @property
    def is_truncated(self) -> bool:
        return any(Status.LENGTH in turn.statuses for turn in self.answered)

    @property
    def has_dropped_messages(self) -> bool:
        return any(answer.dropped_messages for answer in self.answered[-1].answers.all())


class Turn(models.Model):
    battle = models.ForeignKey(Battle, models.CASCADE, related_name="turns")
    key = models.CharField(max_length=64, db_index=True)  # the page's name for the request, which may arrive twice
    prompt = models.TextField()
    cause = models.TextField(blank=True)  # of a failure in a blind battle; it names the model, so it waits for the end

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"turn {self.pk}"

    @property
    def statuses(self) -> set[str]:
        return {answer.status for answer in self.answers.all()}

    @property
    def exclusion_reason(self) -> ExclusionReason | None:
        """Why it does not have two answers to choose between, if it does not."""
        if self.statuses & {Status.FAILED, Status.INTERRUPTED}:
            return ExclusionReason.FAILED
        return ExclusionReason.STOPPED if Status.STOPPED in self.statuses else None


class Answer(Reply):
    turn = models.ForeignKey(Turn, models.CASCADE, related_name="answers")
    side = models.CharField(max_length=1)  # "A" or "B"

    class Meta(Reply.Meta):
        ordering = ["side"]

    def __str__(self) -> str:
        return f"answer {self.pk}"

    @property
    def visible_message(self) -> Message:
        """Whether and how a model thinks would give it away, so a blind battle shows reasoning only after the vote."""
        return self.message if self.turn.battle.revealed else make_assistant_message(self.text, "", self.tool_calls)


class Vote(models.Model):
    """It holds no text, so it stays when its battle or its voter's account is deleted."""

    STYLE = ("length", "headings", "list_items", "bold")

    battle = models.OneToOneField(Battle, models.SET_NULL, null=True, related_name="vote")
    user = models.ForeignKey(User, models.PROTECT, related_name="votes")
    a = models.ForeignKey(LanguageModel, models.PROTECT, related_name="+")
    b = models.ForeignKey(LanguageModel, models.PROTECT, related_name="+")
    choice = models.CharField(max_length=8, choices=Choice)
    score = models.FloatField()  # A's: 1, 0.5 or 0
    blind = models.BooleanField(default=True)
    counts_in = models.CharField(max_length=10, choices=VoteSource, blank=True)  # empty when there is a flaw
    flaw = models.CharField(max_length=8, choices=ExclusionReason, blank=True)
    created = models.DateTimeField(default=timezone.now)

    # How much more of each trait side A had, from -1 to 1.
    length = models.FloatField(default=0)
    headings = models.FloatField(default=0)
    list_items = models.FloatField(default=0)
    bold = models.FloatField(default=0)

    class Meta:
        verbose_name = "arena vote"
        indexes = [models.Index(fields=["counts_in", "a", "b", "score"])]  # a leaderboard reads only this

    def __str__(self) -> str:
        return f"number {self.pk}"
