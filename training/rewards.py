"""The one reward interface. A reward model and `evaluation.rubrics.scoring.RubricScorer` both have it.

Imports no torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol, runtime_checkable

from inference.client import Client
from inference.messages import Message, format_answer
from inference.protocol import Continuation, ModelSpec, RewardRequest
from training.records import Record

Case = tuple[Record, Message]  # a prompt, with whatever a rubric needs of its record, and a reply to it
Reward = Callable[[Sequence[Case]], list[float]]  # one score for each case; higher is better


class Decision(NamedTuple):
    """After `opening`, a reply to `record` must go on as one of `replies` does, or as none of them."""

    record: Record
    opening: str
    replies: Sequence[Message]  # Each begins with `opening`.
    is_required: bool


class Condition(NamedTuple):
    """The decisions about one conditional rule's sentences, or about calling a tool. Neither list is empty."""

    required: list[Decision]
    forbidden: list[Decision]


@runtime_checkable
class RevisingReward(Protocol):
    """A reward that can also offer a better reply, which Improve learns from where no rollout is as good."""

    def __call__(self, cases: Sequence[Case]) -> list[float]: ...

    def revise(self, cases: Sequence[Case]) -> list[Message | None]:
        """Return a reply that may score higher than each case's, or None."""


@dataclass(frozen=True)
class ServedRewardModel:
    """A reward model that the engine runs."""

    client: Client
    spec: ModelSpec
    owner: str = ""

    def __call__(self, cases: Sequence[Case]) -> list[float]:
        return self.client.query(self._build_query(cases)) if cases else []

    async def score_async(self, cases: Sequence[Case]) -> list[float]:
        return await self.client.query_async(self._build_query(cases))

    def _build_query(self, cases: Sequence[Case]) -> RewardRequest:
        items = [Continuation(context=record.context, text=format_answer(reply)) for record, reply in cases]
        return RewardRequest(model=self.spec, items=items, owner=self.owner)


def score_groups(reward: Reward, groups: Sequence[tuple[Record, Sequence[Message]]]) -> list[list[float]]:
    """The scores of each record's replies, from one call."""
    cases = [(record, reply) for record, replies in groups for reply in replies]
    scores = iter(reward(cases) if cases else ())
    return [list(islice(scores, len(replies))) for _, replies in groups]
