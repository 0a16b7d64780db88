"""The rewards that can choose among a chat's drafts: a reward model, or a rubric."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from django.db.models import Q

from webapp.accounts.models import User
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel
from webapp.rubrics import lookup
from webapp.rubrics.models import Rubric
from webapp.runtime import engine

if TYPE_CHECKING:
    from training.rewards import Case

RUBRIC_PREFIX = "rubric "  # in the setting `reward_model`. No model's name has a space.


@dataclass(frozen=True)
class DraftReward:
    name: str
    score: Callable[[Sequence["Case"]], Awaitable[list[float]]]


def list_reward_choices(user: User) -> list[tuple[str, str]]:
    """List the reward models that `user` may use, and the rubrics whose judge, if they have one, `user` may use."""
    models = LanguageModel.objects.visible_to(user).ready()
    rubrics = Rubric.objects.filter(Q(judge=None) | Q(judge__in=models))
    choices = [(model.name, model.name) for model in models.filter(kind=Kind.REWARD)]
    return choices + [(f"{RUBRIC_PREFIX}{rubric}", f"The rubric {rubric}") for rubric in rubrics]


def build_reward(choice: str, user: User) -> DraftReward:
    # These bring pydantic, which start-up does without.
    from training.rewards import ServedRewardModel
    from webapp.rubrics.scoring import build_scorer

    if not choice.startswith(RUBRIC_PREFIX):
        spec = catalog.find_model(choice, user).to_spec()
        return DraftReward(choice, ServedRewardModel(engine.get_client(), spec, str(user.pk)).score_async)
    resolved = lookup.resolve_rubric(choice.removeprefix(RUBRIC_PREFIX))
    judge = lookup.resolve_judge(resolved, find=partial(catalog.find_model, user=user))
    scorer = build_scorer(resolved, judge, owner=str(user.pk))
    if scorer.judge:
        scorer.judge.cache = None  # Drafts are new, and a thread that waits for the judge holds no database connection.
    return DraftReward(f"The rubric {resolved}", lambda cases: asyncio.to_thread(scorer, cases))
