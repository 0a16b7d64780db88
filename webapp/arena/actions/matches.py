"""Blind matches of a tuned model against a baseline, by default its parent."""

from dataclasses import dataclass, field
from functools import cached_property

from django.db import transaction
from django.db.models import Count, Q, QuerySet

from evaluation.statistics import Estimate, compute_confidence_sequence
from evaluation.verdict import Outcome, Verdict, compute_vote_verdict
from inference.errors import NotFound, Refused
from webapp.arena.models import Battle, ExclusionReason, Match, Vote, VoteSource
from webapp.catalog import actions as catalog
from webapp.catalog.models import LanguageModel


@dataclass(frozen=True)
class MatchScore:
    wins: int
    ties: int
    losses: int
    left_out: dict[str, int] = field(default_factory=dict)  # how many blind votes do not count, by the reason in words
    baseline: str = ""  # its name
    margin: float = 0.0

    @property
    def votes(self) -> int:
        return self.wins + self.ties + self.losses

    @cached_property
    def win_rate(self) -> Estimate:
        """A tie is half a win. The interval stays valid however often it is read."""
        return compute_confidence_sequence(self.wins, self.ties, self.losses)

    @cached_property
    def details(self) -> Verdict:
        return compute_vote_verdict(self.wins, self.ties, self.losses, self.baseline, margin=self.margin)

    @property
    def verdict(self) -> Outcome:
        return self.details.outcome


def get_opponent(model: LanguageModel) -> LanguageModel | None:
    """Return the baseline of the model's latest match, by default its parent, if both can answer."""
    match = Match.objects.filter(model=model).first()
    opponent = match.opponent if match else model.parent
    return opponent if opponent and _can_answer(model) and _can_answer(opponent) else None


def start_match(model: LanguageModel, baseline: LanguageModel | None = None, margin: float = 0.0) -> Match:
    """Open the model's one match, against `baseline` or else its parent."""
    opponent = baseline or model.parent
    if opponent is None:
        raise Refused(f"{model} has no parent, so its match needs a baseline.")
    if opponent == model:
        raise Refused(f"{model} cannot be its own baseline.")
    if not 0 <= margin < 1:
        raise Refused("The margin is a fraction below 1, such as 0.1 for 10 points.")
    for contender in model, opponent:
        if not _can_answer(contender):
            raise Refused(f"{contender} cannot generate text, so it cannot be in a match.")
        if contender.archived:
            raise Refused(f"{contender} is archived. Bring it back first.")
    fields = {"baseline": None if opponent == model.parent else opponent, "margin": margin, "is_open": True}
    return Match.objects.update_or_create(model=model, defaults=fields)[0]


def end_match(model: LanguageModel) -> None:
    Match.objects.filter(model=model).update(is_open=False)
    Battle.objects.filter(match__model=model).update(match=None)


def list_active_matches() -> QuerySet[Match]:
    """A match is suspended while either of its models is archived."""
    has_opponent = Q(baseline__archived=False) | Q(baseline=None, model__parent__archived=False)
    matches = Match.objects.filter(has_opponent, is_open=True, model__archived=False)
    return matches.select_related("model__parent", "baseline")


def find_match(pk: int) -> Match:
    match = list_active_matches().filter(pk=pk).first()
    if match is None:
        raise NotFound("This match has ended.")
    return match


def get_match_models(match: Match) -> list[LanguageModel]:
    return [match.model, match.opponent] if match.opponent else [match.model]


def compute_match_score(model: LanguageModel, other: LanguageModel) -> MatchScore:
    """Over all the blind votes between the two that count, whether or not a match brought them together."""
    first, second = (
        dict(Vote.objects.filter(counts_in=VoteSource.BLIND, a=a, b=b).values_list("score").annotate(n=Count("*")))
        for a, b in ((model, other), (other, model))
    )
    wins, ties, losses = (first.get(points, 0) + second.get(1 - points, 0) for points in (1, 0.5, 0))
    excluded = Vote.objects.filter(Q(a=model, b=other) | Q(a=other, b=model), counts_in="", blind=True)
    reason_counts = excluded.values_list("flaw").annotate(n=Count("*")).order_by("flaw")
    left_out = {ExclusionReason(reason).label: count for reason, count in reason_counts}
    margin = Match.objects.filter(model=model).values_list("margin", flat=True).first()
    return MatchScore(wins, ties, losses, left_out, other.name, margin or 0.0)


@transaction.atomic
def promote(model: LanguageModel) -> None:
    catalog.make_default(model)
    end_match(model)


@transaction.atomic
def roll_back(model: LanguageModel) -> None:
    """Undo its promotion. Should it be the default all the same, being the oldest left, its baseline takes over."""
    catalog.roll_back(model)
    if catalog.get_default_model() == model and (opponent := get_opponent(model)) and not opponent.archived:
        catalog.make_default(opponent)
    end_match(model)


@transaction.atomic
def restore_baseline(model: LanguageModel) -> None:
    if not (opponent := get_opponent(model)):
        raise Refused(f"{model} has no parent or baseline that can chat.")
    catalog.roll_back(model)
    catalog.make_default(opponent)
    end_match(model)


def _can_answer(model: LanguageModel) -> bool:
    return model.is_generative and model.is_ready
