"""Blind matches of a tuned model against a baseline. A match is named by the tuned model. People vote in the arena."""

from typing import Literal

from django.db.models import QuerySet
from ninja import Field, Schema

from evaluation.verdict import Outcome
from inference.errors import NotFound
from webapp.accounts.access import Request
from webapp.api.operations.models import find_any
from webapp.api.routing import Body, Router
from webapp.arena.actions import matches
from webapp.catalog.models import LanguageModel
from webapp.runtime import addresses

router = Router()
DECISIONS = {
    "promote": matches.promote,
    "keep_parent": matches.restore_baseline,
    "roll_back": matches.roll_back,
    "end": matches.end_match,
}


class ScoreOut(Schema):
    wins: int
    ties: int
    losses: int
    left_out: dict[str, int]  # votes that do not count, by reason
    verdict: Outcome
    interval: tuple[float, float] | None

    resolve_interval = staticmethod(lambda score: (score.win_rate.low, score.win_rate.high) if score.votes else None)


class MatchOut(Schema):
    model: str
    parent: str | None
    baseline: str
    url: str | None  # where people vote, while the match runs
    score: ScoreOut

    resolve_model = staticmethod(lambda model: model.name)
    resolve_parent = staticmethod(lambda model: model.parent and model.parent.name)
    resolve_baseline = staticmethod(lambda model: _get_baseline(model).name)
    resolve_score = staticmethod(lambda model: matches.compute_match_score(model, _get_baseline(model)))

    @staticmethod
    def resolve_url(model: LanguageModel) -> str | None:
        match = matches.list_active_matches().filter(model=model).first()
        return addresses.build_public_url(match.get_absolute_url()) if match else None


class MatchIn(Body):
    model: str
    baseline: str = Field("", description="By default the parent.")
    margin: float = Field(0, description="By how much the win rate may trail the baseline's and be no worse.")


class DecisionIn(Body):
    decision: Literal["promote", "keep_parent", "roll_back", "end"]


def _find_tuned_model(name: str) -> LanguageModel:
    model = find_any(name)
    _get_baseline(model)
    return model


def _get_baseline(model: LanguageModel) -> LanguageModel:
    if baseline := matches.get_opponent(model) or model.parent:
        return baseline
    raise NotFound(f"{model} has no parent or baseline, so it has no match.")


@router.get("", response=list[MatchOut])
def list_matches(request: Request) -> QuerySet[LanguageModel]:
    """Those that are running."""
    return LanguageModel.objects.filter(match__in=matches.list_active_matches()).select_related("parent")


@router.post("", response={201: MatchOut})
def start_match(request: Request, body: MatchIn) -> LanguageModel:
    baseline = find_any(body.baseline) if body.baseline else None
    return matches.start_match(find_any(body.model), baseline, body.margin).model


@router.get("/{path:model}", response=MatchOut)
def get_match(request: Request, model: str) -> LanguageModel:
    """The score stays when the match has ended."""
    return _find_tuned_model(model)


@router.post("/{path:model}", response=MatchOut)
def decide_match(request: Request, model: str, body: DecisionIn) -> LanguageModel:
    """End the match. `promote` makes the model the default for new chats, and `roll_back` undoes that."""
    tuned_model = _find_tuned_model(model)
    DECISIONS[body.decision](tuned_model)
    return tuned_model
