"""How often a rubric, and each of its criteria, orders two replies as people did."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from evaluation.rubrics.results import ReplyScore
from evaluation.rubrics.schema import Rubric
from evaluation.rubrics.scoring import RubricScorer
from evaluation.statistics import estimate
from inference.errors import Refused
from inference.messages import format_answer
from training.records import Record

Progress = Callable[[float, str], None]  # the fraction that is done, and a note
JUDGED_BATCH_SIZE, BATCH_SIZE = 8, 512  # records between two reports of progress


@dataclass(frozen=True)
class CriterionAgreement:
    name: str
    pair_count: int  # the pairs in which it prefers one reply
    accuracy: float | None  # on those pairs
    interval: tuple[float, float] | None
    missing_count: int  # replies without a judgment


@dataclass(frozen=True)
class Agreement:
    """Shares of the pairs that people ordered. A pair that the rubric ties counts half."""

    accuracy: float
    interval: tuple[float, float]  # 95%, with the pairs of one ranking taken as one trial
    length_baseline: float  # the accuracy of always preferring the longer reply
    ranking_count: int
    pair_count: int
    missing_count: int  # pairs that are left out, because a judgment of either reply is missing
    criteria: list[CriterionAgreement]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class ScoredRankings:
    """Records with the score of each response, and their ordered pairs."""

    records: Sequence[Record]
    scores: list[list[ReplyScore]]
    pairs: list[tuple[int, int, int]]  # the index of a record, then of its preferred and its other response

    def compute_differences(self, values: Sequence[Sequence[Any]]) -> np.ndarray:
        """Return the preferred response's value less the other's, for each pair. `values` is shaped like `scores`."""
        preferred = np.array([values[index][winner] for index, winner, _ in self.pairs], float)
        return preferred - np.array([values[index][loser] for index, _, loser in self.pairs], float)

    @property
    def record_indices(self) -> np.ndarray:
        return np.array([index for index, _, _ in self.pairs], int)


def ignore_progress(fraction: float, note: str) -> None:
    pass


def select_rankings(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if any(record.pairs())]


def score_rankings(
    scorer: RubricScorer, rankings: Sequence[Record], progress: Progress = ignore_progress
) -> ScoredRankings:
    scores: list[list[ReplyScore]] = []
    batch_size = JUDGED_BATCH_SIZE if scorer.rubric.needs_judge else BATCH_SIZE
    for start in range(0, len(rankings), batch_size):
        progress(start / len(rankings), f"Scoring: {start:,} of {len(rankings):,} rankings")
        batch = rankings[start : start + batch_size]
        # Without its responses, or the reply that people preferred would be the expected answer.
        cases = [(replace(record, responses=[]), reply.message) for record in batch for reply in record.responses]
        batch_scores = iter(scorer.score(cases))
        scores += [list(islice(batch_scores, len(record.responses))) for record in batch]
    pairs = [(index, *pair) for index, record in enumerate(rankings) for pair in record.pairs()]
    return ScoredRankings(rankings, scores, pairs)


def measure_agreement(
    scorer: RubricScorer, records: Sequence[Record], progress: Progress = ignore_progress
) -> Agreement:
    rankings = select_rankings(records)
    if not rankings:
        raise Refused("Agreement is measured on rankings, and this data has no record that prefers one response.")
    return summarize_agreement(scorer.rubric, score_rankings(scorer, rankings, progress))


def summarize_agreement(rubric: Rubric, scored: ScoredRankings, margins: np.ndarray | None = None) -> Agreement:
    """`margins` is the preferred reply's lead in each pair, by default that of the rewards in `scored`."""
    if margins is None:
        margins = scored.compute_differences([[score.reward for score in row] for row in scored.scores])
    names = {criterion.name for criterion in rubric.criteria}
    is_missing = [[not names.isdisjoint(score.missing) for score in row] for row in scored.scores]
    is_judged = np.array([not (is_missing[index][a] or is_missing[index][b]) for index, a, b in scored.pairs])
    if not is_judged.any():
        results = (result for row in scored.scores for score in row for result in score.results.values())
        cause = next(result.detail for result in results if result.status == "missing")
        raise Refused(f"No pair of replies has all its judgments. {cause}")
    indices = scored.record_indices[is_judged]
    lengths = [[len(format_answer(response.message)) for response in record.responses] for record in scored.records]
    accuracy, interval = _estimate_accuracy(margins[is_judged], indices)
    return Agreement(
        accuracy=accuracy,
        interval=interval,
        length_baseline=_estimate_accuracy(scored.compute_differences(lengths)[is_judged], indices)[0],
        ranking_count=len(set(indices.tolist())),
        pair_count=len(indices),
        missing_count=int((~is_judged).sum()),
        criteria=[_summarize_criterion(entry.name, entry.weight, scored) for entry in rubric.criteria],
    )


def _summarize_criterion(name: str, weight: float, scored: ScoredRankings) -> CriterionAgreement:
    results = [[score.results[name] for score in row] for row in scored.scores]
    values = [[np.nan if result.status == "missing" else result.value for result in row] for row in results]
    margins = np.nan_to_num(scored.compute_differences(values)) * (-1 if weight < 0 else 1)
    is_decided = margins != 0
    missing_count = sum(result.status == "missing" for row in results for result in row)
    if not is_decided.any():
        return CriterionAgreement(name, 0, None, None, missing_count)
    accuracy, interval = _estimate_accuracy(margins[is_decided], scored.record_indices[is_decided])
    return CriterionAgreement(name, int(is_decided.sum()), accuracy, interval, missing_count)


def _estimate_accuracy(margins: np.ndarray, record_indices: np.ndarray) -> tuple[float, tuple[float, float]]:
    _, indices, counts = np.unique(record_indices, return_inverse=True, return_counts=True)
    points = (np.sign(np.round(margins, 12)) + 1) / 2
    accuracy = estimate((np.bincount(indices, points) / counts).tolist(), (counts / counts.mean()).tolist())
    assert accuracy.low is not None and accuracy.high is not None  # A bounded score always has an interval.
    return accuracy.value, (accuracy.low, accuracy.high)
