"""Scoring a few replies at once, for the editor and the API."""

import random
from dataclasses import dataclass

from evaluation.rubrics.results import ReplyScore
from evaluation.rubrics.schema import Rubric
from evaluation.rubrics.scoring import Case
from evaluation.transcripts import format_transcript
from inference.messages import Message, format_answer, make_assistant_message
from training.records import Record
from webapp.datasets import versions
from webapp.datasets.models import Version
from webapp.rubrics.lookup import ResolvedRubric
from webapp.rubrics.scoring import build_scorer

JUDGED_SAMPLE_SIZE, SAMPLE_SIZE = 6, 30  # replies; a local judge takes seconds for each


@dataclass(frozen=True)
class Trial:
    prompt: str
    reply: str
    score: ReplyScore


def build_case(prompt: str, reply: str, expected: str = "") -> Case:
    record = Record([Message(role="user", content=prompt)], meta={"answer": expected} if expected else {})
    return record, make_assistant_message(reply)


def sample_cases(dataset: Version, rubric: Rubric) -> list[Case]:
    """Return replies spread over `dataset`. They are the same each time, so that an edit's effect shows."""
    size = JUDGED_SAMPLE_SIZE if rubric.needs_judge else SAMPLE_SIZE
    cases = [(record, reply.message) for _, record in versions.sample(dataset) for reply in record.responses]
    return random.Random(dataset.content_hash).sample(cases, min(size, len(cases)))


def run_trials(resolved: ResolvedRubric, judge_name: str, cases: list[Case], owner: str) -> list[Trial]:
    scores = build_scorer(resolved, judge_name, owner=owner).score(cases)
    return [
        Trial(format_transcript(record.context), format_answer(reply), score)
        for (record, reply), score in zip(cases, scores, strict=True)
    ]
