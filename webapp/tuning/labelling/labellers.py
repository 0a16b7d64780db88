"""The two ways in which a model ranks responses: by a score for each, and by comparing each pair."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evaluation.judge import Judge
from evaluation.model import PROMPT_REFUSALS
from training.records import Record, Response, rank_by_pairs
from training.rewards import Reward, score_groups

# Gives each record with the model's ranks in place of any earlier labels, or None if it could not be labelled.
Labeller = Callable[[Sequence[Record]], list[Record | None]]


@dataclass(frozen=True)
class Question:
    """Asked about each response beside the ranking. `options` maps each label that the judge sees to its value."""

    name: str
    text: str
    options: Mapping[str, Any]


@dataclass(frozen=True)
class RewardLabeller:
    """Ranks by the score of a reward model or a rubric. Equal scores tie."""

    reward: Reward

    def __call__(self, records: Sequence[Record]) -> list[Record | None]:
        groups = [(record, [response.message for response in record.responses]) for record in records]
        labelled: list[Record | None] = []
        for record, scores in zip(records, score_groups(self.reward, groups), strict=True):
            levels = sorted(set(scores), reverse=True)
            labelled.append(_relabel(record, [levels.index(score) for score in scores], {"scores": scores}))
        return labelled


@dataclass(frozen=True)
class PairwiseLabeller:
    """Keeps only the pairs that the judge decides alike in both orders, and that lie on no cycle."""

    judge: Judge
    questions: Sequence[Question] = field(default_factory=tuple)

    def __call__(self, records: Sequence[Record]) -> list[Record | None]:
        """A record that is too long for the judge, or that its content filter refuses, gives None."""
        cases = [(record, response.message) for record in records for response in record.responses]
        try:
            decided_pairs = self.judge.decide_pairs(records)
            picks = [
                iter(self.judge.label(cases, question.text, list(question.options))) for question in self.questions
            ]
        except PROMPT_REFUSALS:
            return [None] if len(records) == 1 else [self([record])[0] for record in records]
        labelled: list[Record | None] = []
        for record, pairs in zip(records, decided_pairs, strict=True):
            preferred, ranks = rank_by_pairs(len(record.responses), pairs)
            ratings = {
                question.name: [question.options.get(next(question_picks) or "") for _ in ranks]
                for question, question_picks in zip(self.questions, picks, strict=True)
            }
            labelled.append(
                replace(_relabel(record, ranks, {"criteria": ratings} if ratings else {}), preferred=preferred)
            )
        return labelled


def replace_responses(record: Record, responses: list[Response], meta: dict[str, Any]) -> Record:
    """Return the prompt of `record` with a model's `responses`, and without anything that people said about it.

    The record keeps its split, and the link by which a shared chat can be withdrawn.
    """
    origin = {key: record.meta[key] for key in ("exchange",) if key in record.meta}
    return Record(
        record.context,
        responses,
        meta=origin | meta,
        tools=record.tools,
        split_point=record.split_point,
        labelled_by="model",
    )


def _relabel(record: Record, ranks: Sequence[int], meta: dict[str, Any]) -> Record:
    responses = [replace(response, rank=rank) for response, rank in zip(record.responses, ranks, strict=True)]
    return replace_responses(record, responses, meta)
